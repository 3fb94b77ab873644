{% extends "elementwise.wgsl" %}
{% block value %}
{{ read("y", "array<vec4f>") }}

fn value(row: u32, at: u32) -> vec4f { return x[at] + y[at]; }
{% endblock %}
