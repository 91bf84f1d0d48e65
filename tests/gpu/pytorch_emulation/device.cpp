// What a CUDA build adds to PyTorch's core, without a driver: two cards, their current streams, and a claim to have cuDNN.
// With these, autograd has its threads and streams, and PyTorch chooses operators as it does on a card.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

using namespace c10;

constexpr DeviceIndex CARDS = 2;
static thread_local DeviceIndex card = 0;
static thread_local StreamId streams[CARDS];
extern "C" {
void (*finish_stream)(int card, StreamId stream);  // Python sets it
}

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return CARDS; }
  Device getDevice() const override { return Device(kCUDA, card); }
  void setDevice(Device to) const override { card = to.index(); }
  void uncheckedSetDevice(Device to) const noexcept override { card = to.index(); }
  Device exchangeDevice(Device to) const override { return Device(kCUDA, std::exchange(card, to.index())); }

  Stream getStream(Device of) const override {
    Device device = of.has_index() ? of : getDevice();
    return Stream(Stream::UNSAFE, device, streams[device.index()]);
  }
  Stream getDefaultStream(Device of) const override { return Stream(Stream::DEFAULT, of); }
  Stream exchangeStream(Stream to) const override {
    return Stream(Stream::UNSAFE, to.device(), std::exchange(streams[to.device_index()], to.id()));
  }

  // An event is its stream, and to wait for it finishes all that is on that stream.
  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    destroyEvent(std::exchange(*event, new Stream(stream)), 0);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Stream*>(event); }
  void block(void* event, const Stream&) const override { synchronizeStream(*static_cast<Stream*>(event)); }
  void synchronizeStream(const Stream& stream) const override { finish_stream(stream.device_index(), stream.id()); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return CARDS; }
  int getNumGPUs() const override { return CARDS; }

  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  long versionCuDNN() const override { return 92000; }
  long versionRuntimeCuDNN() const override { return 92000; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
