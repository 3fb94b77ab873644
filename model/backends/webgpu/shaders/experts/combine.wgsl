{% extends "elementwise.wgsl" %}
{% block value %}
// A token's output is its routes' outputs, weighted and added in the order of their ranks.
{% include "routes.wgsl" %}
{{ read("choices", "array<Choice>") }}

fn value(row: u32, at: u32) -> vec4f {
    var total = vec4f();
    for (var route = row * {{ routing.used }}u; route < (row + 1u) * {{ routing.used }}u; route++) {
        total += choices[route].weight * x[route * STRIDE + at % STRIDE];
    }
    return total;
}
{% endblock %}
