"""The index of suffixes and the choice of drafts, on seeded random text."""

import itertools
import random

import pytest

from nvfp4_plugins.samplers.draft_costs import ASYNCHRONOUS, SYNCHRONOUS
from nvfp4_plugins.samplers.drafts import Drafts, choose
from nvfp4_plugins.samplers.suffixes import ORDERS, Odds, SuffixIndex

SEEDS = pytest.mark.parametrize("seed", range(5))


def text(generator, length, vocabulary=100_000):
    return [generator.randrange(vocabulary) for _ in range(length)]


def followers(texts, context):
    """By brute force: the tokens that followed the longest indexed suffix of the context that has occurred."""
    for order in (order for order in reversed(ORDERS) if order <= len(context)):
        places = ((tokens, end) for tokens in texts for end in range(order, len(tokens)))
        if found := [tokens[end] for tokens, end in places if tokens[end - order : end] == context[-order:]]:
            return found
    return []


def guessed(index, context, count):
    return list(itertools.islice(index.continuation(context), count))


def roll_out(drafts, samples):
    """Replays pairs of a prompt and a response in lock step. Yields each step's drafts and their right tokens."""
    running = {object(): (response, [], prompt) for prompt, response in samples}
    for name, (_, written, prompt) in running.items():
        drafts.start(name, prompt, written)
    while running:
        proposed, right = drafts.propose(list(running)), []
        for (name, (response, written, _)), draft in zip(list(running.items()), proposed, strict=True):
            ahead = response[len(written) : len(written) + len(draft) + 1]
            right.append(sum(draft[:end] == ahead[:end] for end in range(1, len(draft) + 1)))
            written += ahead[: right[-1] + 1]
            if len(written) == len(response):
                drafts.finish(name)
                del running[name]
        yield proposed, right


def accepted(drafts, samples):
    return sum(sum(right) for _, right in roll_out(drafts, samples))


@SEEDS
def test_a_guess_followed_the_longest_suffix_however_the_text_arrived(seed):
    generator = random.Random(seed)
    texts = [text(generator, generator.randrange(1, 150), 2 + 3 * seed) for _ in range(3)]
    whole, pieces = SuffixIndex(Odds()), SuffixIndex(Odds())
    for tokens in texts:
        whole.add([], tokens)
        cuts = sorted(generator.choices(range(len(tokens) + 1), k=20))
        for start, end in itertools.pairwise([0, *cuts, len(tokens)]):
            pieces.add(tokens[:start], tokens[start:end])
    assert len(whole) <= len(ORDERS) * sum(map(len, texts))
    contexts = [tokens[:end] for tokens in texts for end in range(0, len(tokens), 5)]
    for context in contexts + [text(generator, 9, 20) for _ in range(30)]:
        guesses = guessed(whole, context, 3)
        chances = [1, *(chance for _, chance in guesses), 0]
        assert guesses == guessed(pieces, context, 3) and chances == sorted(chances, reverse=True)
        for token, _ in guesses:
            assert token in followers(texts, context)
            context = [*context, token]
        assert len(guesses) == 3 or not followers(texts, context)


def test_a_rare_follower_does_not_displace_the_usual_one():
    index = SuffixIndex(Odds())
    for token, expected in [(0, 0), (0, 0), (0, 0), (2, 0), (2, 0), (2, 2)]:
        index.add([1], [token])
        assert guessed(index, [1], 1)[0][0] == expected


@pytest.mark.parametrize("noise", [0.05, 0.3])
def test_the_chances_are_the_rates_at_which_guesses_are_right(noise):
    generator, index, tokens = random.Random(0), SuffixIndex(Odds()), [0]
    expected = right = 0
    for step in range(6000):
        token = generator.randrange(50) if generator.random() < noise else (tokens[-1] + 1) % 50
        for guess, chance in guessed(index, tokens, step > 2000):
            expected, right = expected + chance, right + (guess == token)
        index.add(tokens, [token])
        tokens.append(token)
    assert right > 2000 and expected == pytest.approx(right, rel=0.04)


@SEEDS
def test_a_sample_copies_from_its_own_group_alone_even_after_the_source_has_ended(seed):
    generator = random.Random(seed)
    prompt, other, shared = (text(generator, length) for length in (20, 20, 200))
    late = text(generator, 210) + shared
    assert accepted(Drafts(4, 64, largest_batch=1), [(prompt, shared), (prompt, late)]) > 140
    assert accepted(Drafts(4, 64), [(prompt, shared), (other, late)]) == 0
    assert accepted(Drafts(4, 64), [(prompt + shared, late)]) > 140
    assert accepted(Drafts(4, 64), [(prompt, shared), (prompt, shared)]) == 0, "neither is ahead of the other"


@SEEDS
def test_text_that_cannot_be_predicted_gets_hardly_any_drafts(seed):
    generator = random.Random(seed)
    steps = list(roll_out(Drafts(4, 64), [([1], text(generator, 400, 60)) for _ in range(8)]))
    assert sum(len(draft) for drafts, _ in steps for draft in drafts) < 0.02 * 8 * 400


@SEEDS
def test_drafts_and_memory_keep_within_their_limits(seed):
    generator = random.Random(seed)
    phrases, prompts = [text(generator, 12) for _ in range(12)], [text(generator, 30) for _ in range(4)]
    responses = ([*itertools.chain(*generator.choices(phrases, k=generator.randrange(1, 40)))] for _ in range(24))
    drafts, fullest = Drafts(depth=3, most_rows=20, largest_batch=12, most_entries=1500), 0
    for proposed, _ in roll_out(drafts, [(generator.choice(prompts), response) for response in responses]):
        fullest = max(fullest, len(proposed) + sum(map(len, proposed)) if any(proposed) else 0)
        assert max(map(len, proposed)) <= 3
        assert drafts.entries == sum(len(group.index) for group in drafts._groups.values()) <= 1500
        assert len(proposed) <= 12 or not (any(proposed) or drafts.entries)
    assert fullest == 20 and not (drafts.entries or drafts._groups or drafts._requests)


def test_drafts_stop_when_the_batch_has_too_many_tokens():
    sample = text(random.Random(0), 20), text(random.Random(1), 10) * 100
    limited, unlimited = (accepted(Drafts(4, 64, most_keys=keys), [sample] * 2) for keys in (1000, 3000))
    assert 600 < limited < 800 and unlimited > 1400


@SEEDS
@pytest.mark.parametrize("costs", [SYNCHRONOUS, ASYNCHRONOUS])
def test_the_drafts_are_the_best_that_the_model_allows(seed, costs):
    generator, drafted = random.Random(seed), 0
    for length in (100, 8000, 60_000) * 10:
        chances = [list(itertools.accumulate((generator.random() for _ in "123"), float.__mul__)) for _ in "123"]

        def rate(counts, length=length, chances=chances):
            rows, expected = 3 + sum(counts), 3 + sum(sum(own[:count]) for own, count in zip(chances, counts))
            keys = (3 + sum(counts) * costs.keys_read) * length
            return expected / (costs.step_ms(3, rows, keys) + costs.verification_ms * any(counts))

        chosen = choose([enumerate(own) for own in chances], [length] * 3, 3, 64, costs)
        assert all(draft == list(range(len(draft))) for draft in chosen)
        assert rate(list(map(len, chosen))) == pytest.approx(max(map(rate, itertools.product(range(4), repeat=3))))
        drafted += any(chosen)
    assert drafted > 5
