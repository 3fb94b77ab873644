"""The scheduler and the cache managers, with a stand-in for the model that checks what each slot holds."""

import random
from collections import Counter

import pytest

from octavo.model.plan.batch import PAGE_SIZE, Capacity, Chunk, pages_for
from octavo.server.scheduling.budget import TokenBudget
from octavo.server.scheduling.caches.manager import CacheManager
from octavo.server.scheduling.fairness import prefill_chunks
from octavo.server.scheduling.scheduler import Scheduler
from octavo.server.scheduling.sequence import Sequence
from tests.support.simulation import Simulation, Store


@pytest.mark.parametrize("kinds", ["full", "window", "recurrent", "window recurrent"])
@pytest.mark.parametrize("seed", range(16))
def test_every_sequence_ends_reads_its_own_keys_and_state_and_leaks_no_slot(kinds, seed):
    rng = random.Random(seed)
    context = rng.randint(20, 100)
    sequences = rng.randint(1, 6)
    store = Store(rng) if seed % 2 else None
    limits = {
        "context": context,
        "sequences": sequences,
        "tokens": sequences + rng.choice([0, 5, 100]),
        "outputs": sequences + rng.choice([0, 7]),
        "window": rng.choice([1, 13, 17, 40]) if "window" in kinds else None,
    }
    window_bytes = rng.choice([1, 3])
    state_bytes = rng.choice([1, 7]) if "recurrent" in kinds else 0
    window_pages = min(pages_for(context), Capacity(**limits, pages=0).most_window_pages)
    one_sequence = pages_for(context) + window_pages * window_bytes + state_bytes
    simulation = Simulation(
        rng.random() < 0.8,
        store,
        pages=one_sequence + rng.choice([0, 1, 4, 20, 100]),
        window_bytes=window_bytes,
        state_bytes=state_bytes,
        **limits,
    )
    simulation.guess = lambda at: [(at + n + (rng.random() < 0.2)) % 3 for n in range(rng.randrange(9))]
    stems = [[rng.randrange(3) for _ in range(context)] for _ in range(3)]
    for _ in range(120):
        action = rng.random()
        if action < 0.15:
            prompt = [*rng.choice(stems)[: rng.randrange(context - 1)], rng.randrange(3)]
            options = {"salt": rng.choice(["", "", "b"]), "logits_start": rng.choice([None, None, None, 0])}
            options["group"] = object()
            for _ in range(rng.choice([1, 1, 3, 7])):
                simulation.add(prompt, rng.randint(1, context - len(prompt)), **options)
        elif simulation.lengths and action < 0.2:
            simulation.remove(rng.choice(list(simulation.lengths)))
        elif simulation.lengths:
            simulation.step(rng.choice([0.001, 1]))
    simulation.finish()
    assert store is None or not store.held

    for kind, pool in simulation.caches.pools.items():
        slots = [pool.allocate() for _ in range(simulation.capacity.slots(kind))]
        assert sorted(slots) == list(range(len(slots)))
        for slot in slots:
            pool.release(slot)


def test_a_step_mixes_decodes_and_prompt_chunks():
    simulation = Simulation(tokens=40)
    decoding = simulation.add([1] * 20, new_tokens=5)
    simulation.step()
    prompt = simulation.add([2] * 100)
    assert simulation.step() == {decoding: 1, prompt: 39}


def test_a_short_prompt_passes_a_long_one():
    simulation = Simulation(tokens=40)
    long = simulation.add([1] * 400)
    short = simulation.add([2] * 10)
    assert simulation.step() == {long: 30, short: 10}


def test_sequences_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation()
    for last in range(8):
        simulation.add([1] * 160 + [last])
    simulation.finish()
    assert simulation.num_computed == 160 + 8


def test_the_last_token_is_always_computed():
    simulation = Simulation()
    for cached in (0, 16):
        sequence = simulation.add([1] * 32)
        simulation.finish()
        assert sequence.cached_tokens == cached


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(pages=6, context=96)

    def cached(token, pages):
        sequence = simulation.add([token] * (pages * PAGE_SIZE + 1))
        simulation.finish()
        return sequence.cached_tokens // PAGE_SIZE

    assert [cached(1, 2), cached(2, 2), cached(1, 2), cached(3, 2)] == [0, 0, 2, 0]
    assert [cached(1, 2), cached(2, 2)] == [2, 1]


def test_the_newest_sequence_is_preempted():
    simulation = Simulation(pages=2, context=32)
    old = simulation.add([1] * 16, 10)
    new = simulation.add([2] * 16, 10)
    simulation.step()
    assert simulation.step() == {old: 1}
    assert list(simulation.scheduler.waiting) == [new]


@pytest.mark.parametrize("limits", [{"sequences": 4}, {"pages": 8, "context": 128}])
def test_a_request_with_many_choices_gives_way_to_another(limits):
    simulation = Simulation(**limits)
    for token in range(6):
        simulation.add([token] * 20, 100, group="many")
    simulation.step()
    other = simulation.add([9] * 20)
    assert other in simulation.step()
    assert len(simulation.scheduler.running) == 3


@pytest.mark.parametrize(("users", "rows"), [(1, 8), (2, 4), (3, 1)])
def test_drafts_give_way_as_the_batch_grows(users, rows):
    simulation = Simulation()
    simulation.guess = lambda at: [0] * 20
    for token in range(users):
        simulation.add([token], 50)
    simulation.step()
    assert list(simulation.step().values()) == [rows] * users


def test_the_budget_follows_the_measured_speed():
    budget = TokenBudget(doubling_depth=float("inf"))
    budget.record([Chunk([0] * 512, 0, [], 0)], 1.0)
    assert (budget.prompt_tokens([], 0), budget.prompt_tokens([5] * 11, 0)) == (512, 40)


def test_the_budget_shrinks_with_depth():
    budget = TokenBudget(doubling_depth=1000)
    budget.record([Chunk([0] * 100, 950, [], 0)], seconds=0.1)  # so a shallow token takes half a millisecond
    assert [budget.prompt_tokens([], depth) for depth in (0, 3000)] == pytest.approx([2000, 500], abs=1)
    assert budget.prompt_tokens([9000] * 10, 1000) == pytest.approx(50, abs=1)


def test_a_step_is_shared_among_requests_before_their_sequences():
    simulation = Simulation(tokens=40, sequences=16)
    for token in range(12):
        simulation.add([token] * 18, group="batch")
    chat = simulation.add([99] * 20)
    assert simulation.step()[chat] == 20


def test_an_encoders_requests_take_turns():
    capacity = Capacity(tokens=64, outputs=64, sequences=16, context=64, pages=64)
    scheduler = Scheduler(
        capacity, CacheManager(capacity, {"full": 1}, prefix_cache=False), encoder_only=True
    )
    for group in ["batch"] * 10 + ["other"]:
        scheduler.add(Sequence([1] * 60, logits_start=0, group=group))
    order = []
    for _ in range(3):
        (work,) = step = scheduler.schedule()
        scheduler.complete(step, 0.001)
        scheduler.remove(work.sequence)
        order.append(work.sequence.group)
    assert order == ["batch", "other", "batch"]


def test_slots_are_shared_evenly():
    simulation = Simulation(sequences=8)
    for group in ("first", "second"):
        for token in range(20):
            simulation.add([token], 100, group=group)
        simulation.step()
    assert Counter(sequence.group for sequence in simulation.step()) == {"first": 4, "second": 4}


def test_a_request_with_many_choices_does_not_slow_anothers_steps():
    simulation = Simulation(sequences=64, outputs=64)
    many = [simulation.add([token], 10, group="many") for token in range(48)]
    one = simulation.add([99], 10)
    simulation.step()
    steps = [simulation.step() for _ in range(3)]
    assert [(len(step), one in step) for step in steps] == [(17, True)] * 3
    assert {sequence for step in steps for sequence in step} == {*many, one}


def test_nobody_is_preempted_if_that_would_free_too_little():
    simulation = Simulation(pages=64, context=1024, tokens=1024)
    for _ in range(8):
        simulation.add([1] * 400, 40, group="many")
    simulation.step()
    simulation.add([2] * 700)
    steps = 1
    while simulation.lengths:
        simulation.step()
        steps += 1
    assert simulation.scheduler.preemptions == 0
    assert steps <= 44


def test_a_short_request_passes_one_that_does_not_fit_yet():
    simulation = Simulation(pages=8, context=128)
    simulation.add([1] * 64, 10)
    simulation.step()
    long = simulation.add([2] * 100)
    short = simulation.add([3] * 10)
    step = simulation.step()
    assert (long in step, short in step) == (False, True)


def test_a_blocked_sequence_keeps_its_place_and_takes_no_step():
    simulation = Simulation()
    blocked = simulation.add([1], 10)
    other = simulation.add([2], 10)
    simulation.step()
    blocked.blocked = True
    assert simulation.step() == {other: 1}
    assert blocked in simulation.scheduler.running


def test_a_long_prompt_does_not_delay_a_short_ones_first_token():
    simulation = Simulation(context=4096, pages=512)
    long = simulation.add([1] * 4000)
    simulation.step(seconds=0.128)  # a millisecond for each token
    assert simulation.step(seconds=0.512) == {long: 512}
    short = simulation.add([2] * 30)
    assert simulation.step() == {long: 64, short: 30}


def test_many_long_prompts_delay_a_stream_no_more_than_one_does():
    simulation = Simulation(context=4096, pages=512)
    stream = simulation.add([1] * 128, 10)
    simulation.step(seconds=0.128)
    for token in range(2, 6):
        simulation.add([token] * 1000)
    step = simulation.step()
    assert (step.pop(stream), sum(step.values())) == (1, 64)


def test_a_deep_prompt_holds_back_neither_a_shallow_one_nor_a_short_ones_first_token():
    long, deep, shallow, short = (Sequence([1] * length) for length in (3000, 9000, 200, 60))
    deep.num_computed = 6000

    def cap_at(depth):
        return 16 if depth else 64

    assert prefill_chunks([long, deep, short], 512, cap_at, set()) == {long: 32, deep: 8, short: 60}
    assert prefill_chunks([deep, long, shallow], 512, cap_at, {"stream"}) == {deep: 8, shallow: 32}
