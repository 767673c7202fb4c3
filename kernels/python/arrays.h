// The arrays of an exchange, as Python passes them. They are used in place, never converted.
#pragma once

#include <nanobind/ndarray.h>

#include "loop/exchanger.h"
#include "python/support.h"
#include "runtime/check.h"

namespace moesplit {

template <class T>
using Rows = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

using Ints = nb::ndarray<const int32_t, nb::c_contig, nb::device::cpu>;

inline std::span<const int32_t> SpanOf(const Ints& array) { return {array.data(), array.size()}; }

inline RoutedTokens RoutedFrom(int layer, const Rows<const float>& hidden,
                               const Rows<const int32_t>& ids, const Rows<const float>& weights) {
  Require(hidden.size() > 0 && ids.size() > 0 && ids.shape(0) == hidden.shape(0) &&
              weights.shape(0) == ids.shape(0) && weights.shape(1) == ids.shape(1),
          "the hidden states, ids and weights do not fit each other");
  return {layer,
          static_cast<int>(hidden.shape(0)),
          static_cast<int>(hidden.shape(1)),
          static_cast<int>(ids.shape(1)),
          hidden.data(),
          ids.data(),
          weights.data()};
}

inline float* SumsFrom(const Rows<float>& sums, const RoutedTokens& routed) {
  Require(static_cast<int>(sums.shape(0)) == routed.tokens &&
              static_cast<int>(sums.shape(1)) == routed.width,
          "the sums do not fit the hidden states");
  return sums.data();
}

// An exchange in flight. It keeps alive what that points to.
struct PyPending {
  nb::object exchanger, arrays;
  RoutedTokens routed;
  std::unique_ptr<Pending> pending;
};

template <class Sender>
PyPending SendFromPython(Sender& self, int layer, Rows<const float> hidden, Rows<const int32_t> ids,
                         Rows<const float> weights) {
  PyPending handle = {nb::find(self), nb::make_tuple(hidden, ids, weights),
                      RoutedFrom(layer, hidden, ids, weights), nullptr};
  handle.pending = (Unlocked(), self.Send(handle.routed));
  return handle;
}

}  // namespace moesplit
