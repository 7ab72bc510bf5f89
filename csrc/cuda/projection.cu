// out = x - c d with c = (x . d) / max(d . d, eps); ../cpu/projection.cpp has the gradients.
// A group takes a row in two passes, and the second finds it in L1.
#include "group.h"

namespace fastrec {
namespace {

DEVICE int64_t own_row() { return int64_t(blockIdx.x) * kGroups + group(); }

template <class T>
__global__ void __launch_bounds__(kThreads)
    project_forward(View<T> x, View<T> direction, float eps, View<T> out) {
  const int64_t i = own_row(), width = x.size[1];
  if (i >= x.size[0]) return;
  Quad xd{}, dd{};
  each_quad(width, [&](int64_t j) {
    const Quad d = load(direction.row(i), j, width);
    xd = xd + load(x.row(i), j, width) * d, dd = dd + d * d;
  });
  const float square = group_sum(dd), c = group_sum(xd) / fmaxf(square, eps);
  each_quad(width, [&](int64_t j) {
    store(out.row(i), j, width, load(x.row(i), j, width) - c * load(direction.row(i), j, width));
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    project_backward(View<T> dout, View<T> x, View<T> direction, float eps, View<T> dx, View<T> ddirection) {
  const int64_t i = own_row(), width = x.size[1];
  if (i >= x.size[0]) return;
  Quad xd{}, gd{}, dd{};
  each_quad(width, [&](int64_t j) {
    const Quad d = load(direction.row(i), j, width);
    xd = xd + load(x.row(i), j, width) * d, gd = gd + load(dout.row(i), j, width) * d, dd = dd + d * d;
  });
  const float square = group_sum(dd), below = fmaxf(square, eps);
  const float c = group_sum(xd) / below, e = group_sum(gd) / below, both = square >= eps ? 2 * c * e : 0;
  each_quad(width, [&](int64_t j) {
    const Quad d = load(direction.row(i), j, width), g = load(dout.row(i), j, width);
    store(ddirection.row(i), j, width, both * d - c * g - e * load(x.row(i), j, width));
    store(dx.row(i), j, width, g - e * d);
  });
}

}  // namespace

template <class T>
void Cuda<T>::orthogonal_project_forward(V x, V direction, double eps, V out) {
  launch(project_forward<T>, ceil_div(x.size[0], kGroups), x, direction, float(eps), out);
}

template <class T>
void Cuda<T>::orthogonal_project_backward(V dout, V x, V direction, double eps, V dx, V ddirection) {
  launch(project_backward<T>, ceil_div(x.size[0], kGroups), dout, x, direction, float(eps), dx, ddirection);
}

template struct Cuda<float>;
template struct Cuda<__half>;
template struct Cuda<__nv_bfloat16>;

}  // namespace fastrec
