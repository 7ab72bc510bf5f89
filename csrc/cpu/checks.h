// Checks of the values in index tensors. They run before any memory is touched, and raise ValueError.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

#include "../api.h"

namespace fastrec {
inline namespace FASTREC_ISA {

// `ids` is contiguous.
inline void check_ids(const char* name, Ints ids, int64_t rows, std::optional<int64_t> ignored = {}) {
  const int64_t count = ids.size[0] * (ids.dims == 2 ? ids.size[1] : 1);
  int64_t outside = 0;  // in its sign. Without a branch, this first look is vectorised.
  for (int64_t i = 0; i < count; ++i) outside |= ids.data[i] | int64_t(rows - 1 - uint64_t(ids.data[i]));
  for (int64_t i = 0; outside < 0 && i < count; ++i)
    if ((ids.data[i] < 0 || ids.data[i] >= rows) && ids.data[i] != ignored)
      throw std::invalid_argument(std::string(name) + " holds " + std::to_string(ids.data[i]) +
                                  ", but the table has " + std::to_string(rows) + " rows");
}

// Returns the last offset, and the longest sequence's length.
inline std::pair<int64_t, int64_t> check_offsets(Ints offsets, int64_t rows) {
  const int64_t last = offsets[offsets.size[0] - 1];
  bool sound = offsets[0] == 0 && last <= rows;
  int64_t longest = 0;
  for (int64_t i = 1; sound && i < offsets.size[0]; ++i)
    if ((sound = offsets[i - 1] <= offsets[i])) longest = std::max(longest, offsets[i] - offsets[i - 1]);
  if (!sound)
    throw std::invalid_argument("offsets must start at 0, never decrease and end within the " +
                                std::to_string(rows) + " rows");
  return {last, longest};
}

// Checked offsets. Where none are given, those of a single sequence.
class Offsets {
 public:
  Offsets(Ints given, int64_t rows) : whole_{0, rows}, view_(given ? given : Ints{whole_, 1, {2}, {1}}) {
    check_offsets(view_, rows);
  }
  Offsets(const Offsets&) = delete;

  Ints operator*() const { return view_; }

 private:
  int64_t whole_[2];
  Ints view_;
};

}  // namespace FASTREC_ISA
}  // namespace fastrec
