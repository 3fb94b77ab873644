// One workgroup gathers each expert's routes, so that a matmul reads its weights once for many tokens.

{% include "routes.wgsl" %}
{{ write("sorted", "Sorted") }}
{{ read("choices", "array<Choice>") }}

var<workgroup> tiles: atomic<u32>;

fn run(group: u32, thread: u32) {
    if thread == 0u { atomicStore(&tiles, 0u); }  // wgpu does not clear workgroup memory
    workgroupBarrier();
    for (var expert = thread; expert < {{ routing.experts }}u; expert += THREADS) {
        let start = expert * step.{{ routing.rows }};
        var end = start;
        for (var route = 0u; route < step.{{ routing.rows }} * {{ routing.used }}u; route++) {
            if choices[route].expert == expert {
                sorted.routes[end] = route;
                end++;
            }
        }
        for (var at = start; at < end; at += {{ tile.tokens }}u) {
            sorted.tiles[atomicAdd(&tiles, 1u)] = Tile(expert, at, min({{ tile.tokens }}u, end - at));
        }
    }
    workgroupBarrier();
    if thread == 0u { sorted.count = atomicLoad(&tiles); }
}
