// Checks the NumPy arrays that a bundle's Python module is given, and copies them in and out.
#ifndef GLOWBRIDGE_PORTS_HPP
#define GLOWBRIDGE_PORTS_HPP

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace glowbridge {

namespace py = pybind11;

// The model's inputs and outputs by name, each as a NumPy view of the mutable region.
class Ports {
 public:
  template <class View>
  void input(const std::string &name, const char *dtype, View view) {
    inputs_[py::str(name)] = wrap(dtype, view);
  }

  template <class View>
  void state(const std::string &name, const char *dtype, View view) {
    input(name, dtype, view);
    states_.add(py::str(name));
  }

  template <class View>
  void output(const std::string &name, const char *dtype, View view) {
    outputs_[py::str(name)] = wrap(dtype, view);
  }

  // Lets a call leave this input out. It then keeps its value.
  void optional(const std::string &name) { optional_.add(py::str(name)); }

  void time_axis(const std::string &name, int axis) { axes_[py::str(name)] = axis; }

  // Declares that a step's length is a multiple of this.
  void stream(int multiple) { multiple_ = multiple; }

  // Declares a run-time length that the caller sets, and an input's axis that has that length.
  void length(const std::string &name, int low, int high, std::function<void(int64_t)> set) {
    lengths_[name] = {low, high, std::move(set)};
  }

  void open_axis(const std::string &input, size_t axis, const std::string &length) {
    open_axes_.push_back({input, axis, length});
  }

  // Declares that an output has run-time lengths, which `view` reads after each call.
  template <class View>
  void open_output(const std::string &name, View view) {
    output_lengths_[name] = [view](size_t axis) { return view.length(axis); };
  }

  // Sets the run-time lengths from the shapes of the given arrays, and returns these ports with
  // each input sliced to its lengths. A length that no array gives takes its lowest value.
  Ports with_lengths(const py::dict &given) const {
    const std::map<std::string, py::ssize_t> values = lengths_of(given);
    Ports ports = *this;
    ports.inputs_ = inputs_.attr("copy")();
    for (const OpenAxis &open : open_axes_) {
      const py::str input(open.input);
      const py::ssize_t value = values.at(open.length);
      ports.inputs_[input] = sliced(ports.inputs_[input], open.axis, value);
      if (value == 0) ports.empty_.push_back(open.input);
    }
    for (const auto &[name, value] : values) lengths_.at(name).set(value);
    return ports;
  }

  // Returns these ports sliced along their time axes for a short step, and the step's length. The
  // length is that of the first given array that has a time axis, or 0 if none fits.
  std::pair<Ports, int> fitted(const py::dict &given) const {
    for (auto item : axes_) {
      if (!inputs_.contains(item.first) || !given.contains(item.first)) continue;
      const py::tuple shape = py::getattr(given[item.first], "shape", py::tuple());
      const py::tuple whole = inputs_[item.first].attr("shape");
      if (shape.size() != whole.size()) break;
      const auto length = shape[item.second].cast<py::ssize_t>();
      const auto most = whole[item.second].cast<py::ssize_t>();
      const bool fits = length >= 1 && length <= most;
      if (multiple_ && (!fits || length % multiple_ != 0)) {
        throw py::value_error(text("input {!r} has {} positions, but a step takes multiples of {} up to {}",
                                   item.first, length, multiple_, most));
      }
      if (!fits) break;
      Ports ports = *this;
      ports.inputs_ = first(length, most, inputs_);
      ports.outputs_ = first(length, most, outputs_);
      return {ports, static_cast<int>(length)};
    }
    return {*this, 0};  // `check` then reports any array that doesn't fit.
  }

  // Throws if an input is unknown, missing, or of the wrong type or shape. State may be omitted,
  // and so may an input that has a length of 0.
  void check(const py::dict &given) const {
    for (auto item : given) {
      if (!inputs_.contains(item.first)) {
        throw py::type_error(text("unknown input {!r}; the inputs are {}", item.first,
                                  py::list(inputs_.attr("keys")())));
      }
    }
    for (auto item : inputs_) {
      if (given.contains(item.first)) {
        check_array(item.first, given[item.first], py::reinterpret_borrow<py::array>(item.second));
      } else if (!states_.contains(item.first) && !optional_.contains(item.first) &&
                 !is_empty(item.first)) {
        throw py::type_error(text("input {!r} is missing", item.first));
      }
    }
  }

  // Copies the arrays into the inputs. If any is state, returns a backup of the previous state.
  py::dict write(const py::dict &given) {
    py::dict overwritten;
    // All state is saved, because a call with a given cache length also overwrites a cache entry.
    if (!states_.attr("isdisjoint")(given).cast<bool>()) {
      for (auto name : states_) overwritten[name] = inputs_[name].attr("copy")();
    }
    for (auto item : given) {
      py::object view = inputs_[item.first];
      view[py::ellipsis()] = item.second;
    }
    return overwritten;
  }

  // Returns copies of the outputs.
  py::dict read() const {
    py::dict results;
    for (auto item : outputs_) {
      auto view = py::reinterpret_borrow<py::object>(item.second);
      const auto open = output_lengths_.find(item.first.cast<std::string>());
      const size_t rank = open == output_lengths_.end() ? 0 : py::len(view.attr("shape"));
      for (size_t axis = 0; axis != rank; ++axis) {
        view = sliced(view, axis, static_cast<py::ssize_t>(open->second(axis)));
      }
      results[item.first] = view.attr("copy")();
    }
    return results;
  }

  // Joins the results of several calls along their time axes. Outputs without one are left out.
  py::dict joined(const std::vector<py::dict> &blocks) const {
    py::dict results;
    for (auto item : axes_) {
      if (!outputs_.contains(item.first)) continue;
      py::list parts;
      for (const py::dict &block : blocks) parts.append(block[item.first]);
      results[item.first] = py::module_::import("numpy").attr("concatenate")(parts, item.second);
    }
    return results;
  }

 private:
  struct Length {
    int low, high;
    std::function<void(int64_t)> set;
  };

  struct OpenAxis {
    std::string input;
    size_t axis;
    std::string length;
  };

  // Throws if a length is out of bounds, or if two arrays disagree on it.
  std::map<std::string, py::ssize_t> lengths_of(const py::dict &given) const {
    std::map<std::string, py::ssize_t> values;
    std::map<std::string, std::string> places;
    for (const OpenAxis &open : open_axes_) {
      const py::str input(open.input);
      if (!given.contains(input)) continue;
      const py::tuple shape = py::getattr(given[input], "shape", py::tuple());
      if (shape.size() != py::len(inputs_[input].attr("shape"))) continue;  // `check` reports it.
      const auto value = shape[open.axis].cast<py::ssize_t>();
      const Length &length = lengths_.at(open.length);
      const std::string place = text("along axis {} of input {!r}", open.axis, input);
      if (value < length.low || value > length.high) {
        throw py::value_error(text("the length {!r} is {} {}, but the bundle takes {} to {}",
                                   open.length, value, place, length.low, length.high));
      }
      const py::ssize_t earlier = values.emplace(open.length, value).first->second;
      const std::string &earlier_place = places.emplace(open.length, place).first->second;
      if (earlier != value) {
        throw py::value_error(text("the length {!r} is {} {}, but {} {}; they must be equal",
                                   open.length, earlier, earlier_place, value, place));
      }
    }
    for (const auto &[name, length] : lengths_) values.emplace(name, length.low);
    return values;
  }

  bool is_empty(py::handle input) const {
    return std::find(empty_.begin(), empty_.end(), input.cast<std::string>()) != empty_.end();
  }

  // Returns a view of the first `length` positions along one axis.
  static py::object sliced(const py::object &view, size_t axis, py::ssize_t length) {
    py::list index;
    for (; axis > 0; --axis) index.append(py::slice(py::none(), py::none(), py::none()));
    index.append(py::slice(0, length, 1));
    return view[py::tuple(index)];
  }

  template <class View>
  static py::array wrap(const char *dtype, View view) {
    std::vector<py::ssize_t> shape;
    for (size_t axis = 0; axis != view.rank(); ++axis) {
      shape.push_back(static_cast<py::ssize_t>(view.dim(axis)));
    }
    // Without a base object, pybind11 would copy the data.
    return py::array(py::dtype(dtype), shape, static_cast<const void *>(view.data()), py::none());
  }

  // Slices each view that has a time axis to its first `length / most`.
  py::dict first(py::ssize_t length, py::ssize_t most, const py::dict &views) const {
    py::dict cut = views.attr("copy")();
    for (auto item : axes_) {
      if (!views.contains(item.first)) continue;
      const auto size = views[item.first].attr("shape")[item.second].cast<py::ssize_t>();
      cut[item.first] = sliced(views[item.first], item.second.cast<size_t>(), size * length / most);
    }
    return cut;
  }

  template <class... Values>
  static std::string text(const char *pattern, const Values &...values) {
    return py::str(pattern).format(values...);
  }

  static void check_array(py::handle name, const py::object &value, const py::array &wanted) {
    const py::object dtype = wanted.dtype().attr("name"), shape = wanted.attr("shape");
    if (!py::hasattr(value, "__array_interface__") || !py::hasattr(value, "dtype")) {
      throw py::type_error(text("input {!r} must be a NumPy array of {}", name, dtype));
    }
    const py::object given_dtype = value.attr("dtype").attr("name");
    if (!given_dtype.equal(dtype)) {
      throw py::type_error(text("input {!r} is {}, not {}", name, given_dtype, dtype));
    }
    const py::object given_shape = value.attr("shape");
    if (!given_shape.equal(shape)) {
      throw py::value_error(text("input {!r} has shape {}, not {}", name, given_shape, shape));
    }
  }

  py::dict inputs_, outputs_, axes_;
  py::set states_, optional_;
  int multiple_ = 0;  // It is 0 unless the model is a stream.
  std::map<std::string, Length> lengths_;
  std::vector<OpenAxis> open_axes_;
  std::vector<std::string> empty_;  // The inputs with a length of 0, which may be left out.
  std::map<std::string, std::function<size_t(size_t)>> output_lengths_;
};

}  // namespace glowbridge

#endif  // GLOWBRIDGE_PORTS_HPP
