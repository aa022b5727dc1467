// How persistent.cu shares its items out, so that no last wave leaves multiprocessors idle.
//
// The first `split_items` lie end to end, `span` units each, and every cluster takes `share` units
// of that line. The others go whole, in turn. Whoever has an item's end adds the sums that earlier
// clusters hand over. Each cluster works backwards, so it hands over before it waits for anything.
#pragma once
#include "ptx/language.cuh"

struct Sharing {
  int units, split_items;
  int span, share;  // span is at least units, and less than units + share
};

struct Piece {
  int item, first, stop;  // in units
  int first_helper;       // the clusters from this one up to its own have the item's start
  bool hands_over;
};

struct Pieces {
  const Sharing& all;
  int cluster, clusters, left, whole;

  INLINE Pieces(const Sharing& all, int cluster, int clusters)
      : all(all), cluster(cluster), clusters(clusters),
        left(min((cluster + 1) * all.share, all.split_items * all.span)),
        whole(all.split_items + cluster) {}

  INLINE bool next(Piece& piece, int items) {
    if (const int begin = cluster * all.share; left > begin) {
      const int item = u32(left - 1) / u32(all.span), start = item * all.span;
      piece = {item, max(begin - start, 0), min(left - start, all.units),
               int(u32(start) / u32(all.share)), left - start < all.span};
      left = start;
      return true;
    }
    piece = {whole, 0, all.units, cluster, false};
    whole += clusters;
    return piece.item < items;
  }
};
