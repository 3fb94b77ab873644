// A thread chooses one token's top-k experts. They are distinct and exist even if the logits are NaN.

{% include "routes.wgsl" %}
{{ write("choices", "array<Choice>") }}
{{ read("logits", "array<f32>") }}
{{ read("adjustments", "array<vec2f>") }}  // each expert's selection bias, and the factor on its weight

const EXPERTS = {{ routing.experts }}u;
const USED = {{ routing.used }}u;
const GROUP_SIZE = EXPERTS / {{ router.groups }}u;

var<private> row: u32;
var<private> max_logit: f32;
var<private> denominator: f32;  // of the softmax
var<private> taken: array<u32, (EXPERTS + 31u) / 32u>;  // a bit for each expert that is no longer free

fn probability(expert: u32) -> f32 {
{% if router.scoring == "sigmoid" %}
    return 1.0 / (1.0 + exp(min(-logits[row + expert], 80.0)));
{% else %}
    return exp(logits[row + expert] - max_logit) / denominator;
{% endif %}
}

fn rank(expert: u32) -> f32 {
{% if biased or router.groups > 1 %}
    return probability(expert) + adjustments[expert].x;
{% else %}
    return logits[row + expert];  // these still tell apart the probabilities that round to 0 or 1
{% endif %}
}

fn take(expert: u32) { taken[expert / 32u] |= 1u << (expert % 32u); }

// Sums the two highest ranks of a group.
fn group_rank(group: u32) -> f32 {
    var best = vec2f(-3e38);
    for (var expert = group * GROUP_SIZE; expert < (group + 1u) * GROUP_SIZE; expert++) {
        let own = rank(expert);
        best = vec2f(max(best.x, own), max(best.y, min(best.x, own)));
    }
    return best.x + best.y;
}

// Takes away the experts of each group that too many others outrank.
fn close_groups() {
    var ranks: array<f32, {{ router.groups }}>;
    for (var group = 0u; group < {{ router.groups }}u; group++) { ranks[group] = group_rank(group); }
    for (var group = 0u; group < {{ router.groups }}u; group++) {
        var ahead = 0u;
        for (var other = 0u; other < {{ router.groups }}u; other++) {
            ahead += u32(ranks[other] > ranks[group] || (ranks[other] == ranks[group] && other < group));
        }
        if ahead < {{ router.groups_used }}u { continue; }
        for (var expert = group * GROUP_SIZE; expert < (group + 1u) * GROUP_SIZE; expert++) { take(expert); }
    }
}

fn take_best() -> u32 {
    var best = EXPERTS;
    var best_rank = 0.0;
    for (var expert = 0u; expert < EXPERTS; expert++) {
        let is_free = ((taken[expert / 32u] >> (expert % 32u)) & 1u) == 0u;
        let own = rank(expert);
        if is_free && (best == EXPERTS || own > best_rank) {
            best = expert;
            best_rank = own;
        }
    }
    take(best);
    return best;
}

fn run(group: u32, thread: u32) {
    let token = group * THREADS + thread;
    if token >= step.{{ routing.rows }} { return; }
    row = token * {{ padded(routing.experts) }}u;
    var fault = 0u;  // `exp` need not pass a NaN on
    max_logit = logits[row];
    for (var expert = 0u; expert < EXPERTS; expert++) {
        max_logit = max(max_logit, logits[row + expert]);
        if is_nan(vec4f(logits[row + expert])).x { fault = 0x7FC00000u; }
    }
{% if router.scoring == "softmax" %}
    for (var expert = 0u; expert < EXPERTS; expert++) { denominator += exp(logits[row + expert] - max_logit); }
{% endif %}
{% if router.groups > 1 %}
    close_groups();
{% endif %}

    var total = {{ router.epsilon | float }}f;
    for (var at = token * USED; at < (token + 1u) * USED; at++) {
        let expert = take_best();
        choices[at] = Choice(expert, probability(expert));
        total += probability(expert);
    }
    for (var at = token * USED; at < (token + 1u) * USED; at++) {
        let weight = choices[at].weight{{ " / total" if router.normalized else "" }} * adjustments[choices[at].expert].y;
        choices[at].weight = bitcast<f32>(bitcast<u32>(weight) | fault);
    }
}
