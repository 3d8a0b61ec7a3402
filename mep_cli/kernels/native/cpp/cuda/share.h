// One thread's share of a row, which it reads and writes four entries at a time.
//
// These quads are cut where the scores are aligned in memory, so the first and the last may reach
// beyond the row. They are dealt to the team's members in turn.
#pragma once

#include "../task.h"
#include "stored.h"
#include "team.h"

namespace mep::gpu {

template <class Item>
MEP_DEVICE const Item* row_of(const Operand& operand, int64_t row) {
  if (!operand.data) return nullptr;
  const int64_t index = operand.rows == 1 ? 0 : operand.repeat == 1 ? row : row / operand.repeat;
  return static_cast<const Item*>(operand.data) + index * operand.width;
}

// Four unsigned integers. They stay packed until one is asked for, so a load need not be awaited.
template <class Item>
struct alignas(sizeof(Item) < 4 ? 4 * sizeof(Item) : 16) Four {
  using Word = std::conditional_t<sizeof(Item) == 8, uint64_t, uint32_t>;
  static constexpr int kInWord = sizeof(Word) / sizeof(Item), kBits = 8 * sizeof(Item);

  Word words[4 / kInWord];

  MEP_DEVICE Item operator[](int i) const {
    return Item(words[i / kInWord] >> kBits * (i % kInWord));
  }
  MEP_DEVICE void set(int i, Item item) {
    words[i / kInWord] ^= Word(Item((*this)[i] ^ item)) << kBits * (i % kInWord);
  }
};

template <class T>
struct Quad {
  int column;  // Of its first entry.
  Four<typename T::Raw> raw;
  Four<uint8_t> marked, live;

  // Each has a byte for each entry, which is 0 or 0x80.
  MEP_DEVICE Four<uint8_t> positives() const { return {flags(live) & flags(marked)}; }
  MEP_DEVICE Four<uint8_t> negatives() const { return {flags(live) & ~flags(marked)}; }

 private:
  static MEP_DEVICE uint32_t flags(Four<uint8_t> bytes) {
    const uint32_t word = bytes.words[0];
    return (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
  }
};

template <class T>
class Share {
  using Raw = typename T::Raw;

 public:
  int quads;
  bool has_bad_label = false;

  // A team beyond the last row gets an empty one.
  MEP_DEVICE Share(const Task& task, int64_t rows, const Team& team) {
    const int64_t row = team.row < rows ? team.row : 0;
    n_ = team.row < rows ? int(task.classes) : 0;
    scores_ = static_cast<const Raw*>(task.scores) + row * task.classes;
    mask_ = row_of<uint8_t>(task.mask, row);
    where_ = row_of<uint8_t>(task.where, row);
    labels_ = row_of<int32_t>(task.labels, row);
    label_count_ = mask_ ? 0 : int(task.labels.width);
    first_ = 4 * team.member - int(uintptr_t(scores_) / sizeof(Raw) % 4);
    stride_ = 4 * team.size;
    const int shift = team.bits + 2;
    quads = (n_ - first_ + stride_ - 1) >> shift;
    for (int i = 0; i < label_count_; ++i) {
      const int id = labels_[i];
      has_bad_label |= id >= n_;
      if (id < 0 || id >= n_ || ((id - first_) & (stride_ - 1)) >= 4) continue;
      maybe_labelled_ |= 1u << ((id - first_) >> shift) % 32;
    }
  }

  MEP_DEVICE Quad<T> read(int index) const {
    Quad<T> quad{first_ + index * stride_};
    quad.raw = load(scores_, quad.column);
    quad.live = where_ ? load(where_, quad.column) : inside(quad.column);
    if (mask_) {
      quad.marked = load(mask_, quad.column);
    } else if (maybe_labelled_ >> index % 32 & 1) {
#pragma unroll 1
      for (int i = 0; i < label_count_; ++i) {
        const uint32_t place = uint32_t(labels_[i]) - uint32_t(quad.column);
        if (place < 4) quad.marked.words[0] |= 1u << 8 * place;
      }
    }
    return quad;
  }

  // `row` is this row's place in an output.
  template <class Item>
  MEP_DEVICE void write(Item* row, int column, const Four<Item>& items) const {
    if (is_one_access(row, column)) {
      *reinterpret_cast<Four<Item>*>(row + column) = items;
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (is_inside(column + i)) row[column + i] = items[i];
    }
  }

 private:
  MEP_DEVICE bool is_inside(int column) const { return unsigned(column) < unsigned(n_); }
  MEP_DEVICE bool is_whole(int column) const { return column >= 0 && column + 4 <= n_; }

  template <class Item>
  MEP_DEVICE bool is_one_access(const Item* row, int column) const {
    return is_whole(column) && (uintptr_t(row) / sizeof(Item) + first_) % 4 == 0;
  }

  // What lies beyond the row is 0.
  template <class Item>
  MEP_DEVICE Four<Item> load(const Item* row, int column) const {
    if (is_one_access(row, column)) return *reinterpret_cast<const Four<Item>*>(row + column);
    Four<Item> items{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (is_inside(column + i)) items.set(i, row[column + i]);
    }
    return items;
  }

  MEP_DEVICE Four<uint8_t> inside(int column) const {
    if (is_whole(column)) return {0x01010101};
    Four<uint8_t> flags{};
#pragma unroll
    for (int i = 0; i < 4; ++i) flags.set(i, is_inside(column + i));
    return flags;
  }

  const Raw* scores_;
  const uint8_t *mask_, *where_;
  const int32_t* labels_;
  int n_, label_count_;
  int first_, stride_;           // The column of this thread's first quad, and the step to its next.
  uint32_t maybe_labelled_ = 0;  // Bit i is set if its quad i, i + 32 ... may hold a label.
};

}  // namespace mep::gpu
