"""What real engines must do, judged against an engine with no connector."""

from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.engines import TOLERANCE

PREFILL = {"do_remote_decode": True}
NAN_TOKEN = 1  # `prompt_of` never returns it


def check_sharing(plain, writer, reader, prompt, block):
    first = writer.generate(prompt, 70)
    writer.settle()
    for text in prompt, [*prompt, *first.tokens, 7, 8]:
        reply = reader.generate(text)
        assert reply.cached == (len(text) - 3) // block * block
        assert reply.agrees_with(plain.generate(text))
        reader.settle()


def check_hand_off(plain, prefill, decode, prompt):
    reply = decode.generate(prompt, 8, prefill.generate(prompt, 1, PREFILL).params)
    assert reply.cached == len(prompt) - 1
    assert reply.agrees_with(plain.generate(prompt, 8))
    eventually(lambda: not prefill.used_blocks())


def check_control(engine):
    """With zeros in place of the KV, the other checks would fail."""
    cold = engine.generate(prompt := prompt_of(300))
    engine.settle()
    engine.load_zeros()
    reply = engine.generate(prompt)
    assert reply.cached == 288
    assert reply.distance(cold) > 100 * TOLERANCE


def check_nan_is_not_saved(engine):
    """The model of `engine` embeds `NAN_TOKEN` as NaN. The first prompt is the control."""
    clean_prompt, nan_prompt = prompt_of(100), [NAN_TOKEN, *prompt_of(99)]
    for prompt, expected_tokens in (clean_prompt, 96), (nan_prompt, 0):
        engine.count_cached_tokens(prompt)
        engine.settle()
        assert engine.count_cached_tokens(prompt) == expected_tokens
