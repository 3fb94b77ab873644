{% extends "elementwise.wgsl" %}
{% block value %}
{{ read("factors", "array<f32>") }}
{{ read("batch", "array<Row>") }}

fn value(row: u32, at: u32) -> vec4f { return x[at] * factors[batch[row].positions / {{ period }}u]; }
{% endblock %}
