"""A dtype or a shape that a primitive does not take fails with a sentence, at the author's line."""

import contextlib
import re

import pytest
from support import KERNELS

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.jit.compile_error import errors_in

LINES = (KERNELS / "misuses.cuh").read_text().splitlines()
# By line, some words of its sentence.
MISUSES = {n: x.split(";  // ")[1] for n, x in enumerate(LINES, 1) if ";  // " in x}
every_compiler = pytest.mark.parametrize("compiler", ["sm_90", "sm_86", "emulator"])


@pytest.fixture
def header(tmp_path):
    return tmp_path.resolve() / "mine.cuh"


def error_of(header, text, compiler):
    header.write_text(text)
    real = compiler != "emulator" and contextlib.nullcontext(jit.target_named(compiler))
    with real or tv.emulate("sm_90") as gpu, pytest.raises(tv.CompileError) as caught:
        jit.build(jit.Template("mine", header, "Misuses").program(gpu))
    return caught.value


def only(numbers):
    return "\n".join(x * (n in numbers or n not in MISUSES) for n, x in enumerate(LINES, 1))


@every_compiler
@pytest.mark.sampled(1)
def test_the_first_error_of_each_misuse_is_its_sentence(header, compiler):
    left, sentences = set(MISUSES), {}
    while left:  # NVRTC stops after 100 errors
        for error in errors_in(error_of(header, only(left), compiler).log):
            for path, line in error.places:
                if path == str(header) and line in left:
                    sentences.setdefault(line, error.sentence or f"no assertion: {error.message}")
        assert left & set(sentences), f"lines {left} compile"
        left -= set(sentences)
    assert {n: sentences[n] for n, words in MISUSES.items() if words not in sentences[n]} == {}


@every_compiler
@pytest.mark.parametrize("line", MISUSES)
@pytest.mark.sampled(1)
def test_the_message_is_the_sentence_and_the_line(header, line, compiler):
    error = error_of(header, only({line}), compiler)
    sentence, place, source = str(error).split("\n\n", 1)[1].strip().splitlines()
    assert MISUSES[line] in sentence and sentence == error.first_error
    assert (place.strip(), source.strip()) == (f"{header}:{line}", LINES[line - 1].strip())


@every_compiler
@pytest.mark.parametrize(
    ("members", "words"),
    [
        ("static void run() {}", "int named threads"),
        ("THREADS void run() {}", "one static void run"),
        ("THREADS struct Shared { int x; }; static void run(int) {}", "takes a Shared& first"),
        ("THREADS static void run(float*) {}", "must be a Global, a Tma or a number"),
        ("THREADS static void run(Global<unsigned, 1>) {}", "or a signed integer"),
    ],
)
@pytest.mark.sampled(1)
def test_a_struct_that_is_no_kernel(header, members, words, compiler):
    members = members.replace("THREADS", "static constexpr int threads = 32;")
    text = f"using namespace vidrial;\ntemplate <class> struct Misuses {{ {members} }};"
    message = str(error_of(header, text, compiler))
    assert re.search(f"\n\nstatic assertion failed: .*{re.escape(words)}.*$", message)
