{% extends "elementwise.wgsl" %}
{% block value %}
{{ read("batch", "array<Row>") }}

fn value(row: u32, at: u32) -> vec4f { return x[batch[row].output_row * STRIDE + at % STRIDE]; }
{% endblock %}
