// One operand, as a worker walks it tile by tile.
//
// A row kernel takes whole vectors of T. Where a tile lies like that in the tensor, the kernel gets the tensor itself.
// Otherwise it gets a buffer, which is filled or emptied here: that is where broadcasts, strides, dtypes and sums
// happen.
#pragma once

#include "schedule.h"
#include "transfer.h"

namespace fusedops::detail::elementwise {

// A box of the nest, as rows: one for each step, in which the other axes lie densely.
struct Tile {
  int64_t begin[kMaxAxes];
  int64_t size[kMaxAxes];
  int64_t width;
  int64_t pitch;  // the width, rounded up to whole vectors
};

template <typename T>
class Stream {
 public:
  enum class Role { Read, Write, Sum };

  // The tensor of a sum holds words. A sum needs two buffers, and the others one.
  void open(const Operand& operand, Role role, T* buffer, T* second) {
    operand_ = &operand;
    role_ = role;
    data_ = operand.data;
    type_ = role == Role::Sum ? type_of_words<T>(operand) : operand.type;
    bytes_ = width_of(type_);
    const Movers<T> movers = Movers<T>::of(type_, operand.integer);
    mover_ = role == Role::Read ? movers.gather : role == Role::Write ? movers.scatter : movers.accumulate;
    buffer_ = buffer;
    pending_ = second;
    held_ = nullptr;
  }

  void redirect(T* sums) { data_ = reinterpret_cast<char*>(sums); }

  T* buffer() const { return buffer_; }

  // For the tiles of this shape that follow.
  [[gnu::noinline]] void reshape(const Tile& tile, int rank) {
    flush();
    pattern_.clear();
    int64_t inside = 1;
    for (int axis = rank - 1; axis > 0; inside *= tile.size[axis--]) {
      pattern_.add({tile.size[axis], operand_->strides[axis], inside});
    }
    const bool dense = pattern_.rank == 1 && pattern_.runs[0].tensor_stride == 1 && tile.width == tile.pitch;
    direct_ = dense && type_ == type_of_words<T>(*operand_) && role_ != Role::Sum && !operand_->carried;
    const bool one_row = operand_->carried || (role_ == Role::Read && operand_->strides[0] == 0);
    pitch_ = direct_ ? operand_->strides[0] : one_row ? 0 : tile.pitch;
    elements_ = tile.pitch * (one_row ? 1 : tile.size[0]);
    if (!one_row) {
      pattern_.add({tile.size[0], operand_->strides[0], tile.pitch});
    }
  }

  // For the tiles that follow, which differ only in time.
  void seek(const Tile& tile, int rank) {
    int64_t offset = operand_->origin;
    for (int axis = 1; axis < rank; ++axis) {
      offset += tile.begin[axis] * operand_->strides[axis];
    }
    start_ = data_ + offset * bytes_;
  }

  // A broadcast that the last tile left in the buffer is not fetched again.
  Rows<T> read(int64_t step) {
    char* source = at(step);
    if (!direct_ && source != held_) {
      pattern_.move(mover_, source, bytes_, buffer_);
      held_ = source;
    }
    return rows(step);
  }

  void read_into(T* target) const { pattern_.move(mover_, start_, bytes_, target); }

  Rows<T> rows(int64_t step) const { return {direct_ ? reinterpret_cast<T*>(at(step)) : buffer_, pitch_}; }

  // Tiles that are summed into the same elements are first added lane by lane, so that short rows cost nothing.
  void write(int64_t step) {
    char* target = at(step);
    if (role_ == Role::Write || operand_->carried) {
      if (!direct_) {
        pattern_.move(mover_, target, bytes_, buffer_);
      }
    } else if (target == held_ && ++terms_ < kLongestSum) {
      mover_(reinterpret_cast<char*>(pending_), buffer_, {elements_, 1, 1}, {1, 0, 0});
    } else if (operand_->strides[0] != 0) {
      pattern_.move(mover_, target, bytes_, buffer_);
    } else {
      flush();
      std::swap(buffer_, pending_);
      held_ = target;
      terms_ = 1;
    }
  }

  void flush() {
    if (role_ == Role::Sum && held_ != nullptr) {
      pattern_.move(mover_, held_, bytes_, pending_);
    }
    held_ = nullptr;
  }

 private:
  char* at(int64_t step) const { return start_ + step * operand_->strides[0] * bytes_; }

  const Operand* operand_;
  Role role_;
  Type type_;
  int bytes_;
  bool direct_;
  Mover<T> mover_;
  char* data_;
  char* start_;
  char* held_;  // where the buffer of a read came from, or where `pending_` goes
  T* buffer_;
  T* pending_;
  int64_t pitch_;
  int64_t elements_;
  int64_t terms_;
  Pattern pattern_;
};

}  // namespace fusedops::detail::elementwise
