/* The entry point of search.h. */
#include "isa.h"
#include "layer.h"

EXPORT Error qd_search(const Search *call) {
    _Atomic bool out_of_memory = false;
    Search search = *call;
    search.out_of_memory = &out_of_memory;
    int64_t bits = search.bits, windows = search.level_count;
    REQUIRE(bits >= 2 && bits <= 4 && is_size(windows) && (windows & (windows - 1)) == 0 &&
                windows >> 2 * bits >= TILE && __builtin_ctzll(windows) % bits == 0,
            "the levels do not make a trellis of 2, 3 or 4 bits");
    REQUIRE(search.weight_count % STREAM == 0 && search.code_count == search.weight_count &&
                search.coupling_count == STREAM * STREAM && search.emphasis_count == STREAM,
            "the search takes whole streams of 64");
    parallel_for(isa->search_streams, &search, search.weight_count / STREAM, 16 * windows);
    return out_of_memory ? "out of memory" : NULL;
}
