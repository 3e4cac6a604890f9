"""Sweeps of the strategies, their records, and the traffic that the docs promise."""

import dataclasses
import os
import re
import time
from unittest import mock

import pytest
import retention_formula
import torch
import torch.distributed as dist
from processes import on_ranks
from support import ROOT, qkv

import torch_vidrial as tv
from torch_vidrial.distributed import heads, ring
from torch_vidrial.tuning import records


def own_cache(folder):
    return mock.patch.dict(os.environ, TORCH_VIDRIAL_CACHE=str(folder / str(dist.get_rank())))


def of_every_rank(own):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def strategy_of(context, *inputs, **options):
    with mock.patch.object(ring, "attention", wraps=ring.attention) as watched:
        context.attention(*inputs, **options)
    return "ring" if watched.called else "all_to_all"


def slowed(module, rank):
    def run(*inputs, before=module.attention):
        found = before(*inputs)
        time.sleep(0.4 * (dist.get_rank() == rank))
        return found

    return mock.patch.object(module, "attention", run)


@on_ranks()
def test_the_slowest_rank_decides(mesh, tmp_path):
    inputs, context = qkv("cpu", rows=8, size=4), tv.distributed.ContextParallel(mesh)
    with own_cache(tmp_path):
        assert strategy_of(context, *inputs) == "all_to_all"
        with slowed(heads, mesh.size() - 1):
            sweep = context.tune_attention(*inputs, rounds=1)
        assert sweep.strategy == "ring" and sweep.microseconds["all_to_all"] >= 4e5
        assert of_every_rank(sweep) == [sweep] * mesh.size()
        assert records.read(next((tmp_path / "0/tuning").iterdir())) == [sweep.record]

        later = tv.distributed.ContextParallel(mesh)
        assert strategy_of(context, *inputs) == strategy_of(later, *inputs) == "ring"
        assert strategy_of(later, *qkv("cpu", rows=6, size=4)) == "ring"
        assert strategy_of(later, *qkv("cpu", rows=10, size=4)) == "all_to_all"
        assert strategy_of(later, *inputs, causal=True) == "all_to_all"


@on_ranks(2)
def test_ranks_with_different_records_follow_the_first(mesh, tmp_path):
    inputs = qkv("cpu", rows=8, size=4)
    with own_cache(tmp_path):
        record = tv.distributed.ContextParallel(mesh).tune_attention(*inputs, rounds=1).record
        for year, winners, revision, expected in [
            (3000, ("ring", "all_to_all"), record.revision, "ring"),
            (3001, ("all_to_all", "ring"), record.revision, "all_to_all"),
            (3002, ("ring", "ring"), "outdated", "all_to_all"),
            (3003, ("unknown", "ring"), record.revision, "all_to_all"),
        ]:
            changes = {"tuning": {"strategy": winners[dist.get_rank()]}, "revision": revision}
            records.save(dataclasses.replace(record, measured=str(year), **changes))
            assert strategy_of(tv.distributed.ContextParallel(mesh), *inputs) == expected


@on_ranks(2)
def test_a_sweep_times_what_is_valid_and_disturbs_nothing(mesh, tmp_path):
    context = tv.distributed.ContextParallel(mesh)
    inputs = [x.requires_grad_() for x in qkv("cpu", heads=3, rows=8, size=4)]
    tokens, before = retention_formula.tokens("cpu", 8, 4), torch.get_rng_state()
    with own_cache(tmp_path):
        sweep = context.tune_attention(*inputs, dropout_p=0.5, rounds=1)
        assert list(sweep.microseconds) == ["ring"] and sweep.record.spec["backward"]
        sweep = context.tune_power_retention(*tokens, rounds=1)
        assert set(sweep.microseconds) == {"state", "all_to_all"}
        assert sweep.record.bucket == {"batch": 2, "length": 16}
    assert torch.equal(torch.get_rng_state(), before) and all(x.grad is None for x in inputs)
    with pytest.raises(ValueError, match="rounds"):
        context.tune_attention(*inputs, rounds=0)


def with_bytes_sent(run, *inputs, **options):
    """Its result, and what this rank sent to others."""
    ops, count = torch.ops._c10d_functional, dist.group.WORLD._get_sequence_number_for_group
    with mock.patch.object(ops, "all_to_all_single", wraps=ops.all_to_all_single) as watched:
        before, result = count(), run(*inputs, **options)
    assert count() - before == watched.call_count  # there was no other collective
    calls = [call.args for call in watched.call_args_list]
    sent = (x.nbytes // len(x) * (sum(rows) - rows[dist.get_rank()]) for x, _, rows, _ in calls)
    return result, sum(sent)


@on_ranks()
def test_the_documented_traffic(mesh):
    page = (ROOT / "docs/distributed.md").read_text()
    table = re.findall(r'^\| `(\w+)` \| `"(\w+)"` \| `(.*)` \| `(.*)` \|$', page, re.MULTILINE)
    assert len(table) == 4
    context = tv.distributed.ContextParallel(mesh, check=False)
    for function, strategy, *formulas in table:
        if function == "attention":
            inputs, sizes = qkv("cpu", 1, 8, 8, 8, key_heads=2, value_size=4), {}
        else:
            inputs = retention_formula.tokens("cpu", 8, 16, batch=1, heads=8, key_heads=4)
            sizes = {"G": inputs[3].nbytes, "Z": tv.power_retention_state(1, 4, 16).nbytes}
        q, k, v = (x.requires_grad_() for x in inputs[:3])
        inputs[-1].requires_grad_()
        out, forward = with_bytes_sent(getattr(context, function), *inputs, strategy=strategy)
        _, backward = with_bytes_sent(out.backward, out.detach())
        sizes |= {"P": mesh.size(), "Q": q.nbytes, "KV": k.nbytes + v.nbytes, "O": out.nbytes}
        sizes |= {"c": mesh.size() // 2, "n": 2}
        for sent, formula in zip((forward, backward), formulas, strict=True):
            # The formula of the states leaves out one decay with each slice.
            slack = 2 * (mesh.size() - 1) * 4 * 4 * (strategy == "state")
            assert sent == eval(formula, sizes) + slack, (function, strategy, formula, sent)
