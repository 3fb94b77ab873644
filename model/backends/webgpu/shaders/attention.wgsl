// Paged attention with an online softmax. A workgroup takes up to four queries that share a sequence and a
// KV head, one in each component of a vector, so a key or a value is read once for all four.
//
// It walks the keys in blocks of THREADS. First a thread scores one key. Then it takes one quad of the head,
// and adds that up over every TEAMS-th value of the block.
//
// A step of few rows would leave most of a GPU idle. So there several workgroups take a stretch of the keys
// each, and `merge.wgsl` joins their results.

{% set sources = ["q"] %}
{% include "kv_cache.wgsl" %}
{{ write("out", "array<f32>") }}
// Their count, then each one's first query and number of queries. A query is row * SHARING + head in its group.
{{ read("jobs", "array<vec2u>") }}

const LANES = THREADS;
const TEAMS = THREADS / QUADS;
const SHARING = {{ heads.count // heads.kv_count }}u;
const HIDDEN = -3e38;
{% include "reduce.wgsl" %}
{% if splits > 1 %}
{{ write("parts", "array<f32>") }}  // as `merge.wgsl` reads them
{% endif %}

{% if heads.kv_type == "f32" %}
{{ read("cache", "array<vec4f>") }}
fn cached(at: u32, quad: u32) -> vec4f { return cache[at / 4u + quad]; }
{% elif heads.kv_type == "f16" and f16 %}
{{ read("cache", "array<vec4<f16>>") }}
fn cached(at: u32, quad: u32) -> vec4f { return vec4f(cache[at / 2u + quad]); }
{% elif heads.kv_type == "f16" %}
{{ read("cache", "array<vec2u>") }}
fn cached(at: u32, quad: u32) -> vec4f {
    let pairs = cache[at / 2u + quad];
    return vec4f(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
}
{% else %}
{{ read("cache", "array<u32>") }}
fn cached(at: u32, quad: u32) -> vec4f {
    let bytes = bitcast<vec4i>(vec4u(cache[at + quad]) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u);
    return vec4f(bytes) * bitcast<f32>(cache[at + QUADS + quad / 8u]);
}
{% endif %}

var<workgroup> queries: array<mat4x4f, QUADS>;  // [quad, query, element]
var<workgroup> shares: array<vec4f, THREADS>;
var<workgroup> values: array<u32, THREADS>;  // where each of the block's starts

fn run(workgroup_number: u32, thread: u32) {
    let splits = select(1u, {{ splits }}u, step.tokens <= {{ few_rows }}u);
    let group = workgroup_number / splits;
    let split = workgroup_number % splits;
    if group / piece.count >= jobs[0].x { return; }
    let job = jobs[1u + group / piece.count];
    let head = group % piece.count;
    let asked = job.x + min(vec4u(0u, 1u, 2u, 3u), vec4u(job.y - 1u));
    let row = asked / SHARING;
    let asking = (piece.first + head) * SHARING + asked % SHARING;
    let starts = row * {{ padded(heads.count * heads.size) }}u + asking * SIZE;
    if thread < QUADS {
        queries[thread] = mat4x4f({% for i in "xyzw" %}q_quad(starts.{{ i }}, thread), {% endfor %});
    }
    let nexts = vec4u({% for i in "xyzw" %}rows[row.{{ i }}].positions, {% endfor %}) + 1u;
    let ends = {{ "nexts" if causal else "vec4u(rows[row.x].end)" }};
    let firsts = {% if window %}nexts - min(nexts, vec4u({{ window }}u)){% else %}vec4u(){% endif %};
    let stretch = ((ends.w - firsts.x - 1u) / (splits * THREADS) + 1u) * THREADS;
    let first = firsts.x + split * stretch;
    workgroupBarrier();

    var peak = vec4f(HIDDEN);
    var total = vec4f();
    var mixed = mat4x4f();  // [query, element of this thread's quad]
    for (var block = first; block < min(first + stretch, ends.w); block += THREADS) {
        let position = block + thread;
        let key = record(rows[row.x].table, min(position, ends.w - 1u), head);
        var scores = vec4f();
        for (var quad = 0u; quad < QUADS && position < ends.w; quad++) {
            scores += cached(key, quad) * queries[quad];
        }
        scores *= {{ scale }}f;
{% if cap %}
        scores = {{ cap }}f * safe_tanh(scores / {{ cap }}f);
{% endif %}
        let is_seen = (vec4u(position) >= firsts) & (vec4u(position) < ends);
        let higher = max(peak, lanes_max(select(vec4f(HIDDEN), scores, is_seen), thread));
        let fade = exp(max(peak - higher, vec4f(-200.0)));
        peak = higher;
        let raised = select(exp(scores - peak), scores, is_nan(scores));  // `exp` may hide a NaN
        shares[thread] = select(vec4f(), raised, is_seen);
        values[thread] = key + WORDS;
        total = total * fade + shares[thread];
        workgroupBarrier();

        mixed = mat4x4f({% for i in range(4) %}mixed[{{ i }}] * fade[{{ i }}], {% endfor %});
        let count = select(0u, min(THREADS, ends.w - block), thread < TEAMS * QUADS);
        for (var number = thread / QUADS; number < count; number += TEAMS) {
            let value = cached(values[number], thread % QUADS);
            let share = shares[number];
            mixed += mat4x4f(value * share.x, value * share.y, value * share.z, value * share.w);
        }
        workgroupBarrier();
    }

    total = lanes_sum(total, thread);
    for (var query = 0u; query < job.y; query++) {
        shares[thread] = mixed[0];
        mixed = mat4x4f(mixed[1], mixed[2], mixed[3], vec4f());  // a varying index would cost it its registers
        workgroupBarrier();
{% if splits > 1 %}
        let part = ((row[query] * {{ heads.count }}u + asking[query]) * splits + split) * (SIZE + 2u);
        if splits > 1u && thread == 0u {
            parts[part + SIZE] = peak[query];
            parts[part + SIZE + 1u] = total[query];
        }
{% endif %}
        for (var element = thread; element < SIZE; element += THREADS) {
            var sum = 0.0;
            for (var team = 0u; team < TEAMS; team++) {
                sum += shares[team * QUADS + element / 4u][element % 4u];
            }
{% if splits > 1 %}
            if splits > 1u {
                parts[part + element] = sum;
                continue;
            }
{% endif %}
            out[starts[query] + element] = sum / total[query];
        }
        workgroupBarrier();
    }
}
