// glowbridge::Tensor, the view through which a bundle's C++ class exposes its inputs and outputs.
#ifndef GLOWBRIDGE_TENSOR_HPP
#define GLOWBRIDGE_TENSOR_HPP

#include <stddef.h>

namespace glowbridge {
namespace detail {

// Computes sizes and row-major offsets from the dimensions, at compile time.
template <size_t... Dims>
struct Shape {
  static constexpr size_t size() { return 1; }
  static constexpr size_t dim(size_t) { return 1; }
  static constexpr size_t offset() { return 0; }
};

template <size_t First, size_t... Rest>
struct Shape<First, Rest...> {
  using Inner = Shape<Rest...>;
  static constexpr size_t size() { return First * Inner::size(); }
  static constexpr size_t dim(size_t axis) { return axis == 0 ? First : Inner::dim(axis - 1); }
  template <class Index, class... Indices>
  static constexpr size_t offset(Index first, Indices... rest) {
    return static_cast<size_t>(first) * Inner::size() + Inner::offset(rest...);
  }
};

}  // namespace detail

// A view of a dense, row-major tensor with elements of type `T` and the fixed shape `Dims`. It
// doesn't own the data, so it is cheap to copy. Indices aren't checked against the shape.
//
//   Tensor<float, 2, 3> x(pointer);
//   x(1, 2) = 5;  // the same element as x[5]
template <class T, size_t... Dims>
class Tensor {
  using Shape = detail::Shape<Dims...>;

 public:
  using value_type = T;

  constexpr Tensor(T *first) : first_(first) {}

  // The number of axes, the length of one axis, the number of elements, and their size in bytes.
  static constexpr size_t rank() { return sizeof...(Dims); }
  static constexpr size_t dim(size_t axis) { return Shape::dim(axis); }
  static constexpr size_t size() { return Shape::size(); }
  static constexpr size_t size_bytes() { return size() * sizeof(T); }

  constexpr T *data() const { return first_; }
  constexpr T *begin() const { return first_; }
  constexpr T *end() const { return first_ + size(); }

  // Returns the element at `position` in the flattened tensor.
  constexpr T &operator[](size_t position) const { return first_[position]; }

  // Returns the element at the given indices, one for each axis.
  template <class... Indices>
  constexpr T &operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == sizeof...(Dims), "give one index for each axis");
    return first_[Shape::offset(indices...)];
  }

 private:
  T *first_;
};

}  // namespace glowbridge

#endif  // GLOWBRIDGE_TENSOR_HPP
