// From packed tiles of the Encoding E to tensor-core fragments of T.
//
// Codes::read takes a lane's part of a tile, and Codes::decode gives one step's A fragment, which
// is still to be scaled by its Group.
#pragma once
#include "decoders/exl3.cuh"
#include "decoders/fields.cuh"
#include "decoders/trellis.cuh"

template <typename T, typename E>
struct Decoder : E {
  using Number = T;
  using Group = ::Group<T, E>;
  using Codes = Either<E::DECODING == TRELLIS, TrellisCodes<T, E>,
                       Either<E::EXL3, Exl3Codes<T, E>, FieldCodes<T, E>>>;
};
