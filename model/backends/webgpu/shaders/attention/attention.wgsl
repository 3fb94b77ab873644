// Paged attention with an online softmax. A workgroup takes up to four queries that share a sequence and a
// KV head, one in each component of a vector, so a key or a value is read once for all four.
//
// It walks the keys in blocks of THREADS. First a thread scores one key. Then it takes four elements of the
// head (a quad), and sums those, weighted, over every TEAMS-th value of the block.
//
// A step of few rows would leave most of a GPU idle. In such a step several workgroups take one split of the
// keys each, as in flash decoding, and `merge.wgsl` joins their results.

{% set sources = ["q"] %}
{% include "kv_cache.wgsl" %}
{{ write("out", "array<f32>") }}
// The number of jobs, and then each job's first query and number of queries.
// Queries are numbered row * GROUP_SIZE + the head's place in its group.
{{ read("jobs", "array<vec2u>") }}

const LANES = THREADS;
const TEAMS = THREADS / QUADS;
const GROUP_SIZE = {{ heads.count // heads.kv_count }}u;  // query heads that share a KV head
const MASKED = -3e38;
{% include "reduce.wgsl" %}
{% if splits > 1 %}
{{ write("parts", "array<f32>") }}  // as `merge.wgsl` reads them
{% endif %}

{% if has_sinks or bias_width %}
// Each head's sink and then its position biases, in one binding, since a shader may have only eight.
{{ read("learned", "array<f32>") }}
fn learned_at(heads: vec4u, columns: vec4u) -> vec4f {
    let at = heads * {{ has_sinks + bias_width }}u + columns;
    return vec4f(learned[at.x], learned[at.y], learned[at.z], learned[at.w]);
}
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
var<workgroup> probs: array<vec4f, THREADS>;
var<workgroup> value_starts: array<u32, THREADS>;  // where each of the block's values starts in the cache

fn run(workgroup_number: u32, thread: u32) {
    let splits = select(1u, {{ splits }}u, step.{{ query_rows }} <= {{ max_split_rows }}u);
    let group = workgroup_number / splits;
    let split = workgroup_number % splits;
    if group / piece.count >= jobs[0].x { return; }
    let job = jobs[1u + group / piece.count];
    let head = group % piece.count;
    let query_ids = job.x + min(vec4u(0u, 1u, 2u, 3u), vec4u(job.y - 1u));
    let row = query_ids / GROUP_SIZE;
    let query_heads = (piece.first + head) * GROUP_SIZE + query_ids % GROUP_SIZE;
    let starts = row * {{ padded(heads.count * heads.size) }}u + query_heads * SIZE;
    if thread < QUADS {
        queries[thread] = mat4x4f({% for i in "xyzw" %}q_quad(starts.{{ i }}, thread), {% endfor %});
    }
    let causal_ends = vec4u({% for i in "xyzw" %}rows[row.{{ i }}].positions, {% endfor %}) + 1u;
{% if causal %}
    let ends = causal_ends;
{% elif window %}
    let ends = min(causal_ends + {{ window - 1 }}u, vec4u(rows[row.x].end));
{% else %}
    let ends = vec4u(rows[row.x].end);
{% endif %}
    let firsts = {% if window %}causal_ends - min(causal_ends, vec4u({{ window }}u)){% else %}vec4u(){% endif %};
    let split_keys = ((ends.w - firsts.x - 1u) / (splits * THREADS) + 1u) * THREADS;
    let first = firsts.x + split * split_keys;
    workgroupBarrier();

    var running_max = vec4f(MASKED);
    var total = vec4f();
{% if has_sinks %}
    if split == 0u {  // a sink counts once, as a key whose value is zero
        running_max = learned_at(query_heads, vec4u());
        total = vec4f(f32(thread == 0u));
    }
{% endif %}
    var accumulators = mat4x4f();  // [query, element of this thread's quad]
    for (var block = first; block < min(first + split_keys, ends.w); block += THREADS) {
        let position = block + thread;
        let key = key_start(rows[row.x].table, min(position, ends.w - 1u), head);
        var scores = vec4f();
        for (var quad = 0u; quad < QUADS && position < ends.w; quad++) {
            scores += cached(key, quad) * queries[quad];
        }
        scores *= {{ scale }}f;
{% if bias_width %}
        let offsets = vec4i(i32(position) + 1) - vec4i(causal_ends);
        let columns = clamp(offsets + {{ bias_width // 2 }}, vec4i(), vec4i({{ bias_width - 1 }}));
        scores += learned_at(query_heads, vec4u(columns) + {{ has_sinks | int }}u);
{% endif %}
{% if cap %}
        scores = {{ cap }}f * safe_tanh(scores / {{ cap }}f);
{% endif %}
        let is_visible = (vec4u(position) >= firsts) & (vec4u(position) < ends);
        let new_max = max(running_max, lanes_max(select(vec4f(MASKED), scores, is_visible), thread));
        let rescale = exp(max(running_max - new_max, vec4f(-200.0)));
        running_max = new_max;
        let exponentials = select(exp(scores - running_max), scores, is_nan(scores));  // `exp` may hide a NaN
        probs[thread] = select(vec4f(), exponentials, is_visible);
        value_starts[thread] = key + WORDS;
        total = total * rescale + probs[thread];
        workgroupBarrier();

        accumulators = mat4x4f({% for i in range(4) %}accumulators[{{ i }}] * rescale[{{ i }}], {% endfor %});
        let count = select(0u, min(THREADS, ends.w - block), thread < TEAMS * QUADS);
        for (var number = thread / QUADS; number < count; number += TEAMS) {
            let value = cached(value_starts[number], thread % QUADS);
            let prob = probs[number];
            accumulators += mat4x4f(value * prob.x, value * prob.y, value * prob.z, value * prob.w);
        }
        workgroupBarrier();
    }

    total = lanes_sum(total, thread);
    for (var query = 0u; query < job.y; query++) {
        probs[thread] = accumulators[0];
        // Shifted, because indexing by `query` would move the accumulators out of registers.
        accumulators = mat4x4f(accumulators[1], accumulators[2], accumulators[3], vec4f());
        workgroupBarrier();
{% if splits > 1 %}
        let part = ((row[query] * {{ heads.count }}u + query_heads[query]) * splits + split) * (SIZE + 2u);
        if splits > 1u && thread == 0u {
            parts[part + SIZE] = running_max[query];
            parts[part + SIZE + 1u] = total[query];
        }
{% endif %}
        for (var element = thread; element < SIZE; element += THREADS) {
            var sum = 0.0;
            for (var team = 0u; team < TEAMS; team++) {
                sum += probs[team * QUADS + element / 4u][element % 4u];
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
