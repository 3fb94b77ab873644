// A thread chooses one token's top-k experts. They are distinct and exist even if the scores are NaN.

{% include "routes.wgsl" %}
{{ write("choices", "array<Choice>") }}
{{ read("scores", "array<f32>") }}

const EXPERTS = {{ routing.experts }}u;
const USED = {{ routing.used }}u;

fn run(group: u32, thread: u32) {
    let token = group * THREADS + thread;
    if token >= step.tokens { return; }
    let row = token * {{ padded(routing.experts) }}u;
    var taken: array<u32, (EXPERTS + 31u) / 32u>;
    var max_score = 0.0;
    var total = 0.0;
    for (var rank = 0u; rank < USED; rank++) {
        var best = EXPERTS;
        for (var expert = 0u; expert < EXPERTS; expert++) {
            let is_free = ((taken[expert / 32u] >> (expert % 32u)) & 1u) == 0u;
            if is_free && (best == EXPERTS || scores[row + expert] > scores[row + best]) { best = expert; }
        }
        taken[best / 32u] |= 1u << (best % 32u);
        if rank == 0u { max_score = scores[row + best]; }
        let weight = exp(scores[row + best] - max_score);
        choices[token * USED + rank] = Choice(best, weight);
        total += weight;
    }
    var total_of_all = 0.0;
    var fault = 0u;  // `exp` need not pass a NaN on
    for (var expert = 0u; expert < EXPERTS; expert++) {
        total_of_all += exp(scores[row + expert] - max_score);
        if (bitcast<u32>(scores[row + expert]) & 0x7FFFFFFFu) > 0x7F800000u { fault = 0x7FC00000u; }
    }
    for (var at = token * USED; at < (token + 1u) * USED; at++) {
        let weight = choices[at].weight / {{ "total" if normalized else "total_of_all" }};
        choices[at].weight = bitcast<f32>(bitcast<u32>(weight) | fault);
    }
}
