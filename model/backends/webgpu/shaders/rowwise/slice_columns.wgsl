{% extends "elementwise.wgsl" %}
{% block value %}
fn value(row: u32, at: u32) -> vec4f { return gather(row, {{ padded(x_width) }}u, columns_of(at) + {{ start }}u); }
{% endblock %}
