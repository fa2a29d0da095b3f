// A typed and shaped view of a dense, row-major tensor.
#ifndef GLOWBRIDGE_TENSOR_HPP
#define GLOWBRIDGE_TENSOR_HPP

#include <stddef.h>

namespace glowbridge {
namespace detail {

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

template <class T, size_t... Dims>
class Tensor {
  using Shape = detail::Shape<Dims...>;

 public:
  using value_type = T;

  constexpr Tensor(T *first) : first_(first) {}

  static constexpr size_t rank() { return sizeof...(Dims); }
  static constexpr size_t dim(size_t axis) { return Shape::dim(axis); }
  static constexpr size_t size() { return Shape::size(); }
  static constexpr size_t size_bytes() { return size() * sizeof(T); }

  constexpr T *data() const { return first_; }
  constexpr T *begin() const { return first_; }
  constexpr T *end() const { return first_ + size(); }

  // The element at a position in the flattened tensor.
  constexpr T &operator[](size_t position) const { return first_[position]; }

  // The element at one index for each axis.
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
