"""Power Retention in the example transformer, which then generates from states of fixed size."""

import copy
import time
from functools import partial

import torch
from graphs import captured
from torch import Tensor, nn
from transformer import Size, Transformer, rotate

import torch_vidrial as tv

TEMPERATURE = 0.7


class Retention(nn.Module):
    """Once it is given a state, each call continues from the last."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.layer = tv.nn.PowerRetention(size.width, size.heads, key_heads=size.key_heads)
        self.state: Tensor | None = None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rotary = partial(rotate, cos=cos[:, None], sin=sin[:, None])  # the heads follow the length
        if self.state is None:
            return self.layer(x, rotary=rotary)
        if x.shape[1] == 1:
            return self.layer.step(x, state=self.state, rotary=rotary)
        out, state = self.layer(x, rotary=rotary, initial_state=self.state, return_final_state=True)
        self.state.copy_(state)  # a graph holds its address
        return out


class Decoder:
    """Continues prompts of shape (batch, length). `logits` are those of the next token."""

    @torch.no_grad()
    def __init__(self, model: Transformer, prompt: Tensor) -> None:
        self._model = copy.deepcopy(model)  # which is not compiled, and may be given states
        states = []
        for mixer in self._model.modules():
            if isinstance(mixer, Retention):
                mixer.state = mixer.layer.empty_state(len(prompt))
                states.append(mixer.state)
        self._token, self._position = prompt.new_zeros(len(prompt), 1), prompt.new_zeros(())
        self.logits = torch.zeros(len(prompt), 256, device=prompt.device)
        self._next = captured(self._step) if prompt.is_cuda else self._step
        for changed_by_the_capture in *states, self._position:
            changed_by_the_capture.zero_()
        self._feed(prompt)

    def _feed(self, tokens: Tensor) -> None:
        self.logits.copy_(self._model(tokens, start=self._position)[:, -1])
        self._position += tokens.shape[1]

    def _step(self) -> None:
        """All that changes from step to step is in tensors, the position included."""
        gumbel_noise = -torch.empty_like(self.logits).exponential_().log()
        self._token.copy_((self.logits / TEMPERATURE + gumbel_noise).argmax(-1, keepdim=True))
        self._feed(self._token)

    @torch.no_grad()
    def next_token(self) -> Tensor:
        """Draws one for each prompt, as (batch, 1)."""
        self._next()
        return self._token.clone()


def generate(model: Transformer, prompt: bytes, count: int) -> tuple[bytes, float]:
    """The next `count` bytes, and how many a second came after the prompt's pass."""
    decoder = Decoder(model, torch.tensor([list(prompt)], device=model.embedding.weight.device))
    decoder.logits[0, 0].item()  # waits for the GPU
    start = time.perf_counter()
    tokens = torch.cat([decoder.next_token() for _ in range(count)], 1)[0].tolist()
    return bytes(tokens), count / (time.perf_counter() - start)
