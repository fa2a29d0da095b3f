// The pybind11 class `Model` of a bundle's Python module, which takes and returns NumPy arrays. The
// generated NAME_module.cpp instantiates it.
#ifndef GLOWBRIDGE_MODULE_HPP
#define GLOWBRIDGE_MODULE_HPP

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <stdexcept>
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

  void time_axis(const std::string &name, int axis) { axes_[py::str(name)] = axis; }

  // Returns these ports sliced along their time axes for a short step, and the step's length. The
  // length is that of the first given array that has a time axis, or 0 if none fits.
  std::pair<Ports, int> fitted(const py::dict &given) const {
    for (auto item : axes_) {
      if (!inputs_.contains(item.first) || !given.contains(item.first)) continue;
      const py::tuple shape = py::getattr(given[item.first], "shape", py::tuple());
      const py::tuple whole = inputs_[item.first].attr("shape");
      if (shape.size() != whole.size()) break;
      const auto length = shape[item.second].cast<py::ssize_t>();
      if (length < 1 || length > whole[item.second].cast<py::ssize_t>()) break;
      Ports ports = *this;
      ports.inputs_ = first(length, inputs_);
      ports.outputs_ = first(length, outputs_);
      return {ports, static_cast<int>(length)};
    }
    return {*this, 0};  // `check` then reports any array that doesn't fit.
  }

  // Throws if an input is unknown, missing, or of the wrong type or shape. State may be omitted.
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
      } else if (!states_.contains(item.first)) {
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
    for (auto item : outputs_) results[item.first] = item.second.attr("copy")();
    return results;
  }

 private:
  template <class View>
  static py::array wrap(const char *dtype, View view) {
    std::vector<py::ssize_t> shape;
    for (size_t axis = 0; axis != view.rank(); ++axis) {
      shape.push_back(static_cast<py::ssize_t>(view.dim(axis)));
    }
    // Without a base object, pybind11 would copy the data.
    return py::array(py::dtype(dtype), shape, static_cast<const void *>(view.data()), py::none());
  }

  // Slices each view that has a time axis to its first `length` positions.
  py::dict first(py::ssize_t length, const py::dict &views) const {
    py::dict cut = views.attr("copy")();
    for (auto item : axes_) {
      if (!views.contains(item.first)) continue;
      py::list index;
      for (int axis = item.second.cast<int>(); axis > 0; --axis) {
        index.append(py::slice(py::none(), py::none(), py::none()));
      }
      index.append(py::slice(0, length, 1));
      cut[item.first] = views[item.first][py::tuple(index)];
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
  py::set states_;
};

// One instance of a model, with its own storage. The generated `Binding` provides the types `Model`
// and `Storage`, the `target` name, `ports(model)` and `step(model, length)`.
template <class Binding>
class PythonModel {
  using Model = typename Binding::Model;
  using Storage = typename Binding::Storage;

 public:
  static void define(py::module_ &module) {
    py::class_<PythonModel>(module, "Model", py::module_local(), "One instance, with its own state.")
        .def(py::init<>())
        .def("run", &PythonModel::call<false>, "Compute the outputs; leave the state as it is.")
        .def("step", &PythonModel::call<true>, "Compute the outputs and carry the state.")
        .def("reset", &PythonModel::reset, "Give the state its initial value.")
        .def("_time_calls", &PythonModel::time_calls);
  }

  PythonModel() : storage_(new Storage()), model_(*storage_), ports_(Binding::ports(model_)) {
    if (!Model::supported()) {
      throw std::runtime_error(std::string("this CPU can't run code for ") + Binding::target);
    }
    reset();
  }

 private:
  void reset() { model_.reset(); }

  // Implements `step` if `Carry` is true, and otherwise `run`. State that the caller passes in is
  // rolled back after `run`, and after a failure.
  template <bool Carry>
  py::dict call(const py::args &mapping, const py::kwargs &arrays) {
    const py::dict given = py::type::of(py::dict())(*mapping, **arrays);
    auto [ports, length] = Carry ? ports_.fitted(given) : std::pair(ports_, 0);
    ports.check(given);
    const py::dict overwritten = ports.write(given);
    const int status = Carry ? Binding::step(model_, length) : model_.run();
    const py::dict results = ports.read();
    if (status != 0 || !Carry) ports.write(overwritten);
    raise_for(status);
    return results;
  }

  double time_calls(size_t count) {
    raise_for(model_.run());
    const auto start = std::chrono::steady_clock::now();
    for (size_t done = 0; done < count; ++done) model_.run();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  // Turns the entry point's status into a Python exception.
  static void raise_for(int status) {
    constexpr int kIndexOutOfRange = 1, kCapacityExceeded = 2, kDivisionByZero = 4;
    if (status == kIndexOutOfRange) {
      throw py::index_error("an index is out of range, such as a token outside its table");
    }
    if (status == kCapacityExceeded) throw std::overflow_error("the cache is full; call reset");
    if (status == kDivisionByZero) {
      py::set_error(PyExc_ZeroDivisionError, "the model divides an integer by zero");
      throw py::error_already_set();
    }
    if (status != 0) throw std::runtime_error("the model returned " + std::to_string(status));
  }

  std::unique_ptr<Storage> storage_;
  Model model_;
  Ports ports_;
};

}  // namespace glowbridge

#endif  // GLOWBRIDGE_MODULE_HPP
