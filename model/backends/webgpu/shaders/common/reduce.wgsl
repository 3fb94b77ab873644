// Reductions over each run of LANES neighbouring threads, all of which get the result. The whole workgroup
// must call them together. Subgroups do as much as they span, and workgroup memory does the rest.

var<workgroup> partial: array<vec4f, THREADS>;

{% for name, combined in [("sum", "total + other"), ("max", "max(total, other)")] %}
fn lanes_{{ name }}(value: vec4f, thread: u32) -> vec4f {
    var total = value;
    var span = 1u;
{% if subgroups %}
    for (; span < min(LANES, subgroup_size); span *= 2u) {
        let other = subgroupShuffleXor(total, span);
        total = {{ combined }};
    }
    if span == LANES { return total; }
{% endif %}
    partial[thread] = total;
    workgroupBarrier();
    let first = thread / LANES * LANES;
    total = partial[first];
    for (var lane = span; lane < LANES; lane += span) {
        let other = partial[first + lane];
        total = {{ combined }};
    }
    workgroupBarrier();
    return total;
}
{% endfor %}
