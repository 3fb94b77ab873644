"""Where windows and recurrent states can be resumed, and what they take, with no model."""

import random

import pytest

from octavo.model.plan.batch import PAGE_SIZE, pages_for
from tests.support.simulation import Simulation, Store

KINDS = {"window": {"window": 40}, "recurrent": {"state_bytes": 10}}
KINDS["both"] = KINDS["window"] | KINDS["recurrent"]
each_kind = pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)


def words(rng, count):
    return [rng.randrange(3, 100) for _ in range(count)]


def roomy(kinds, **settings):
    return Simulation(**{"pages": 5000, "context": 8192} | kinds | settings)


@each_kind
@pytest.mark.parametrize("rewrites", [False, True])
@pytest.mark.parametrize("pages", [5000, 260])  # the second has no room for the resume points of past turns
def test_a_turn_computes_what_is_new_and_at_most_a_page_more(kinds, rewrites, pages):
    rng = random.Random(0)
    simulation = roomy(kinds, pages=pages, tokens=100)
    history = words(rng, 200)
    unchanged = 0
    for _ in range(20):
        history += words(rng, rng.randint(5, 50))
        sequence = simulation.run(history + [2] * rng.randint(1, 16), rng.randint(1, 50))
        assert unchanged - PAGE_SIZE <= sequence.cached_tokens
        unchanged = len(history if rewrites else sequence.tokens)
        history = history + words(rng, 20) if rewrites else sequence.tokens


@each_kind
def test_a_shared_prefix_is_found_at_its_third_use(kinds):
    rng = random.Random(0)
    simulation = roomy(kinds)
    system = words(rng, 200)
    assert [simulation.run(system + words(rng, 100)).cached_tokens for _ in range(4)] == [0, 0, 192, 192]


@each_kind
def test_a_likely_prefix_is_found_at_its_second_use(kinds):
    rng = random.Random(0)
    simulation = roomy(kinds)
    system = words(rng, 200)
    simulation.add(system + words(rng, 100)).likely_prefix = len(system)
    simulation.finish()
    assert simulation.run(system + words(rng, 100)).cached_tokens == 192


@each_kind
def test_prompts_that_arrive_together_compute_each_shared_page_once(kinds):
    rng = random.Random(0)
    simulation = roomy(kinds, tokens=100)
    system, document = words(rng, 160), words(rng, 320)
    for prompt in [system + words(rng, 300), system + document + [1], *[system + document + [2]] * 4]:
        simulation.add(prompt)
    simulation.finish()
    assert simulation.num_computed == 160 + 300 + 320 + 5


@each_kind
def test_a_sequence_that_was_stopped_goes_on_from_its_last_page(kinds):
    simulation = roomy(kinds, tokens=100)
    prompt = words(random.Random(0), 1000)
    stopped = simulation.add(prompt)
    for _ in range(3):
        simulation.step()
    simulation.remove(stopped)
    assert simulation.run(prompt).cached_tokens == 288


def test_a_long_prompt_with_state_can_be_edited_in_its_middle():
    simulation = roomy(KINDS["recurrent"])
    prompt = words(random.Random(0), 6000)
    simulation.run(prompt)
    assert simulation.run([*prompt[:5000], 1]).cached_tokens == 4096


def test_a_window_frees_the_pages_that_it_has_left():
    simulation = roomy({"window": 160}, tokens=64)
    simulation.run(words(random.Random(0), 2000), 1)
    assert sum(kind == "window" for kind, _ in simulation.memory) <= pages_for(160 + 64) + 2


def test_a_long_reply_keeps_no_trail_of_states():
    simulation = roomy(KINDS["recurrent"])
    simulation.run([1] * 40, 500)
    assert simulation.caches.pools["recurrent"].num_cached == 3


def test_snapshots_never_cost_a_sequence_its_place():
    simulation = Simulation(pages=4 * (10 + 4), state_bytes=10)
    for token in range(4):
        simulation.add([token] * 20, 40)
    assert len(simulation.step()) == 4
    simulation.finish()
    assert simulation.scheduler.preemptions == 0


@each_kind
def test_a_resume_point_keeps_its_pages_though_they_were_computed_twice(kinds):
    rng = random.Random(0)
    simulation = roomy(kinds, pages=200, tokens=32)
    system = words(rng, 320)
    simulation.run(system + words(rng, 100))
    second = simulation.add(system + words(rng, 100), 2)
    while second.num_computed < 320:
        simulation.step()
    assert simulation.caches.pools["full"].num_cached == (420 - 320) // PAGE_SIZE


@each_kind
def test_the_point_where_a_sequence_resumed_outlasts_what_followed_it(kinds):
    rng = random.Random(0)
    simulation = roomy(kinds, pages=200, tokens=32)
    system = words(rng, 160)
    simulation.run([*system, 1])
    second = simulation.run(system + words(rng, 480))
    assert second.cached_tokens == 160
    while second.page_hash(30) in simulation.caches.pools["full"]:
        simulation.run(words(rng, 20), 1)
    assert simulation.run(system + words(rng, 50)).cached_tokens == 160


def test_sequences_that_share_a_snapshot_each_need_a_state_of_their_own():
    simulation = roomy(KINDS["recurrent"])
    system = words(random.Random(0), 160)
    simulation.run([*system, 1])
    caches = simulation.caches
    pair = [simulation.add([*system, token]) for token in (2, 3)]
    for sequence in pair:
        caches.admit(sequence)
    pools = caches.pools
    assert caches.budget.available - caches.spare(pair) == 2 * (
        pools["recurrent"].slot_bytes + pools["full"].slot_bytes
    )


@each_kind
def test_a_store_resumes_a_chat_after_a_restart(kinds):
    rng = random.Random(0)
    store = Store(rng, failures=0)
    first = roomy(kinds, store=store).run(words(rng, 300), 40)
    assert roomy(kinds, store=store).run([*first.tokens, 1]).cached_tokens == 336
    assert roomy(kinds, store=store).run(first.tokens[:295] + [1] * 30).cached_tokens == 288
