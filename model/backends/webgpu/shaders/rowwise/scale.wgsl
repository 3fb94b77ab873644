{% extends "elementwise.wgsl" %}
{% block value %}
fn value(row: u32, at: u32) -> vec4f { return x[at] * {{ factor }}f; }
{% endblock %}
