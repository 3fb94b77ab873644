// One binding of a layer's cache holds some of its KV heads: [page, slot, head, key or value, words].

{{ read("rows", "array<Row>") }}
{{ read("pages", "array<u32>") }}
{{ uniform("piece", "Piece") }}  // which KV heads this binding holds

const SIZE = {{ heads.size }}u;
const QUADS = {{ heads.quads }}u;  // four-element vectors in a head; the last is padded with zeros
const WORDS = {{ heads.words }}u;  // in one cached key or value

// Returns the word at which a key starts in the cache. Its value follows it.
fn key_start(table: u32, position: u32, head: u32) -> u32 {
    let slot = pages[table + position / PAGE] * PAGE + position % PAGE;
    return (slot * piece.count + head) * 2u * WORDS;
}

{% for name in sources %}
{{ read(name, "array<f32>") }}

// Reads four elements of the head that begins at `start`, with zeros beyond its end.
fn {{ name }}_quad(start: u32, quad: u32) -> vec4f {
    let places = vec4u(0u, 1u, 2u, 3u) + quad * 4u;
    let at = start + min(places, vec4u(SIZE - 1u));
    return select(vec4f(), vec4f({% for i in "xyzw" %}{{ name }}[at.{{ i }}], {% endfor %}), places < vec4u(SIZE));
}
{% endfor %}
