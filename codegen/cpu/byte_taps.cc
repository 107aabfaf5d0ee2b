#include "codegen/cpu/byte_taps.h"

#include <bit>

namespace detfuse::cpu {

ByteTaps::ByteTaps(Code& code, Word word, const Value& group)
    : code_(code), each_(ElementsIn(word)), first_channel_(group * filter_[1]) {
  zero_ =
      Unsigned(Load(code.Pointer(code.Size(code.schedule.anchor_loads[2].view.address()), "i8")));
}

Value ByteTaps::Unsigned(const Value& stored) const {
  return map_.dtype == DType::kI8 ? stored + INT8_MIN : stored;
}

void ByteTaps::CopyByChannel(const Segment& segment, const Value& to, int64_t pitch) const {
  constexpr int kMaxUnrolled = 4;
  const int64_t channels = filter_[1];
  // Few CPUs can mask bytes, so the last vector overlaps the one before it.
  const int size = std::bit_floor<uint64_t>(std::min<int64_t>(channels, code_.lanes * each_));
  Value row = to + segment.slot * pitch;
  row.element = each_ == 4 ? "i8" : "i16";
  const auto fill = [&](const Value& tap, const Value& begin, const Value& end,
                        const std::function<Value(const Value&, const Value&)>& read) {
    code_.For(begin, end, 1, [&](const Value& i) {
      const auto copy = [&](const Value& c) {
        Store(row + (i * (pitch * each_) + tap * channels + c),
              Cast("zext", read(i, c), row.element));
      };
      if (channels > int64_t{kMaxUnrolled} * size) {
        code_.For(0, channels - size, size, copy);
      } else {
        for (int64_t c = 0; c < channels - size; c += size) copy(c);
      }
      copy(channels - size);
    });
  };
  const auto padding = [&](const Value&, const Value&) { return code_.Typed(zero_, "i8", size); };
  code_.For(filter_[2], [&](const Value& r) {
    code_.For(filter_[3], [&](const Value& s) {
      const Value tap = r * filter_[3] + s, y = y_.At(segment.y, r), x = x_.At(segment.x, s);
      // How many of the segment's pixels have this tap before a column.
      const auto before = [&](const Value& column) {
        return Min(Max(column - x + (x_.stride - 1), 0) / x_.stride, segment.count);
      };
      const Value begin = x_.padded ? before(0) : 0;
      const Value end = Select(y_.Inside(y), x_.padded ? before(x_.in) : segment.count, begin);
      const Value first = AddressOf(map_, {segment.n, first_channel_, y, x});
      fill(tap, 0, begin, padding);
      fill(tap, begin, end, [&](const Value& i, const Value& c) {
        return Unsigned(Load(first + (i * (map_.strides[3] * x_.stride) + c), size));
      });
      if (x_.padded || y_.padded) fill(tap, end, segment.count, padding);
    });
  });
}

void ByteTaps::CopyByPixel(const Segment& segment, const Value& to, int64_t pitch) const {
  constexpr int kMaxSkipped = 4;
  const int lanes = code_.lanes;
  const int64_t channels = filter_[1];
  const int64_t span = lanes * x_.stride;
  const bool plain = map_.strides[3].is(1) && x_.stride <= kMaxSkipped;
  code_.For(CountTiles(depth_, each_), [&](const Value& word) {
    std::vector<Values> starts;
    Value rows_inside = true;
    for (int j = 0; j < each_; ++j) {
      const Value step = Min(word * each_ + j, depth_ - 1), tap = step / channels;
      starts.push_back({segment.n, first_channel_ + step % channels,
                        y_.At(segment.y, tap / filter_[3]), x_.At(segment.x, tap % filter_[3])});
      rows_inside = rows_inside & y_.Inside(starts[j][2]);
    }
    code_.For(0, segment.count, lanes, [&](const Value& i) {
      const auto put = [&](const std::function<Value(const Values&)>& read) {
        Value words = 0;
        for (int j = 0; j < each_; ++j) {
          const Value bytes = Cast("zext", read(Moved(starts[j], 3, i * x_.stride)), "i32");
          words = words | (bytes << j * (32 / each_));
        }
        Store(to + (word * pitch + segment.slot + i), words);
      };
      const auto whole = [&](const Values& at) {
        const Value all = Load(AddressOf(map_, at), span);
        return Unsigned(Shuffle(all, all, lanes, [&](int l) { return l * x_.stride; }));
      };
      const auto masked = [&](const Values& at) {
        const Value column = at[3] + code_.Iota("i64", lanes) * x_.stride,
                    inside = y_.Inside(at[2]);
        const Value wanted = (column >= 0) & (column < x_.in);
        const Value wide = code_.Read(map_, {at, 3, wanted, x_.stride}, inside);
        return Select(wanted & inside, Unsigned(Cast("trunc", wide, "i8")), zero_);
      };
      const Value left = x_.At(segment.x + i, 0),
                  right = x_.At(segment.x + i, filter_[3] - 1) + span;
      code_.If(
          plain ? rows_inside & (left >= 0) & (right <= x_.in) : false, [&] { put(whole); },
          [&] { put(masked); });
    });
  });
}

Value ByteTaps::Ones(const Value& word) const {
  constexpr int kOnes = 0x01010101;
  const Value all = code_.Typed(kOnes, "i32", code_.lanes);
  return depth_ % 4 == 0 ? all : Select(word < depth_ / 4, all, kOnes >> (4 - depth_ % 4) * 8);
}

Value ByteTaps::SumRow(const Value& row) const {
  const Variable sum(code_.Typed(0, "i32", code_.lanes));
  code_.ForEachRun({1, CountTiles(depth_, 4)}, [&](const Value& first, const Value& mask) {
    const Value ones =
        Ones(code_.Iota("i32", code_.lanes) + Cast("trunc", code_.Typed(first, "i64"), "i32"));
    sum.Set(Accumulate(code_, Word::kBytes, Load(row + first, code_.lanes, mask), ones, *sum));
  });
  return Reduce("add", *sum);
}

Value ByteTaps::SumColumns(const Value& first, int64_t pitch) const {
  const Variable sum(code_.Typed(0, "i32", code_.lanes));
  code_.For(CountTiles(depth_, 4), [&](const Value& word) {
    sum.Set(
        Accumulate(code_, Word::kBytes, Load(first + word * pitch, code_.lanes), Ones(word), *sum));
  });
  return *sum;
}

}  // namespace detfuse::cpu
