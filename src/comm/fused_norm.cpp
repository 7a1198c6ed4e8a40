#include "comm/fused_norm.hpp"

#include <array>
#include <bit>

#include "comm/parts.hpp"
#include "numeric/format.hpp"
#include "numeric/scalar.hpp"

namespace allfold::comm {
namespace {

/// The nearest float32, with -0 as +0. Its bits are tested, because the caller's floating-point
/// mode may take a subnormal for zero.
std::uint32_t float_bits_of(double number) {
  const auto bits = static_cast<std::uint32_t>(numeric::encode_scalar(DataType::float32, number));
  return bits == numeric::float_sign ? 0 : bits;
}

void set_numbers(const ArgumentChecks& check, const RmsNorm& norm, FusedNorm& fused) {
  const std::uint32_t eps = float_bits_of(norm.eps);
  if (eps >= numeric::float_infinity)
    check.refuse("eps is ", norm.eps, ", but must be a finite float32 that is not negative");
  fused.eps = std::bit_cast<float>(eps);

  const std::uint32_t offset = float_bits_of(norm.weight_offset);
  if ((offset & ~numeric::float_sign) >= numeric::float_infinity)
    check.refuse("weight_offset is ", norm.weight_offset, ", but must be a finite float32");
  fused.weight_offset = std::bit_cast<float>(offset);

  if (const auto* given = std::get_if<double>(&norm.scale)) {
    const std::uint32_t scale = float_bits_of(*given);
    if (scale <= std::bit_cast<std::uint32_t>(0x1p-128F) || scale >= numeric::float_infinity) {
      check.refuse("scale is ", *given,
                   ", but must be positive, and both it and 1 / scale must be finite float32s");
    }
    fused.scale = std::bit_cast<float>(scale);
  }
}

/// `send` is one part.
void set_shape(const ArgumentChecks& check, const Argument& send, const Argument& weight,
               bool has_parts, FusedNorm& fused) {
  const auto [data, length, type] = weight.buffer;
  if (length == 0 || length > RmsNorm::longest_row) {
    check.refuse("weight has ", length, " elements, but a row must have 1 to ",
                 RmsNorm::longest_row);
  }
  const Argument& typed = send.is_absent() || has_parts ? weight : send;
  fused.type = typed.buffer.type;
  if (fused.type != DataType::bfloat16 && fused.type != DataType::float16 &&
      fused.type != DataType::float32) {
    check.refuse(typed.name, " has type ", fused.type,
                 ", but must have bfloat16, float16 or float32");
  }
  if (type != fused.type)
    check.refuse("weight has type ", type, ", but send has type ", fused.type);
  if (has_parts && !send.is_absent() && !accumulates_in_float32(send.buffer.type))
    check.refuse("send has type ", send.buffer.type, ", which is not summed in float32");
  fused.row_length = length;
  fused.rows = send.buffer.count / length;
  if (send.buffer.count % length != 0) {
    check.refuse(send.name, " has ", send.buffer.count,
                 " elements, which are not whole rows of the ", length, " of weight");
  }
  if (fused.rows > most_fused_rows)
    check.refuse("send has ", fused.rows, " rows, but the most is ", most_fused_rows);
}

Quantization quantization_of(const ArgumentChecks& check, const Argument& recv, const RmsNorm& norm,
                             DataType sum_type, bool has_parts) {
  const bool has_scale = !std::holds_alternative<std::monostate>(norm.scale);
  const bool is_scaled = has_scale || norm.row_scales;
  const DataType type = recv.buffer.type;
  if (has_scale && norm.row_scales)
    check.refuse("scale and row_scales are both given, but a float8 output takes only one");
  if (type == DataType::float8_e4m3) {
    if (!is_scaled) check.refuse("recv has type ", type, ", which needs scale or row_scales");
  } else if (!recv.is_absent()) {
    if (type != sum_type) {
      check.refuse("recv has type ", type, ", but must have that of ",
                   has_parts ? "weight" : "send", ", which is ", sum_type, ", or float8_e4m3");
    }
    if (is_scaled) {
      check.refuse(has_scale ? "scale" : "row_scales", " is given, but recv has type ", type,
                   " and only float8_e4m3 is scaled");
    }
  }
  if (!has_scale) return norm.row_scales ? Quantization::row_scales : Quantization::none;
  return std::holds_alternative<double>(norm.scale) ? Quantization::scale_given
                                                    : Quantization::scale_in_memory;
}

void require(const ArgumentChecks& check, const Argument& argument, std::size_t count,
             DataType type, const char* reason) {
  if (argument.buffer.type != type && !argument.is_absent())
    check.refuse(argument.name, " has type ", argument.buffer.type, ", but must have ", type);
  if (argument.buffer.count != count) {
    check.refuse(argument.name, " has ", argument.buffer.count, " elements, but needs ", count,
                 reason);
  }
}

/// `part` is `send`, unless that is in parts.
FusedNorm check_fused_norm(const ArgumentChecks& check, const Argument& send, const Argument& part,
                           const Argument& recv, const RmsNorm& norm) {
  const bool has_parts = &part != &send;
  const auto* scale_buffer = std::get_if<ConstBuffer>(&norm.scale);
  const Argument weight{"weight", norm.weight};
  const Argument residual{"residual", norm.residual.value_or(Buffer{})};
  const Argument scale{"scale", scale_buffer != nullptr ? *scale_buffer : ConstBuffer{}};
  const Argument row_scales{"row_scales", norm.row_scales.value_or(Buffer{})};
  // Those that are written come first.
  constexpr std::size_t written = 3;
  const std::array buffers{&recv, &residual, &row_scales, &send, &weight, &scale};
  for (const Argument* buffer : buffers) check.buffer(*buffer);

  FusedNorm fused{};
  set_shape(check, part, weight, has_parts, fused);
  fused.quantization = quantization_of(check, recv, norm, fused.type, has_parts);
  fused.has_residual = norm.residual.has_value();
  check.same_count(part, recv);
  if (norm.residual)
    require(check, residual, part.buffer.count, fused.type,
            has_parts ? ", the count of recv" : ", the count of send");
  if (norm.row_scales)
    require(check, row_scales, fused.rows, DataType::float32, ", one for each row");
  if (scale_buffer != nullptr) require(check, scale, 1, DataType::float32, "");
  set_numbers(check, norm, fused);

  const bool is_in_place =
      send.begin() == recv.begin() && send.buffer.type == recv.buffer.type && !fused.is_quantized();
  for (std::size_t index = 0; index < written; ++index) {
    const Argument& one = *buffers[index];
    for (const Argument* other : std::span{buffers}.subspan(index + 1)) {
      const bool is_main_pair = &one == &recv && other == &send;
      if (!one.overlaps(*other) || (is_main_pair && is_in_place)) continue;
      check.refuse(one.name, " at ", one.buffer.data, " overlaps ", other->name, " at ",
                   other->buffer.data,
                   is_main_pair ? "; to work in place they must have one start and one type" : "");
    }
  }

  fused.weight = static_cast<const std::byte*>(weight.buffer.data);
  fused.scale_address = static_cast<const float*>(scale.buffer.data);
  if (norm.residual) fused.residual = static_cast<std::byte*>(norm.residual->data);
  if (norm.row_scales) fused.row_scales = static_cast<float*>(norm.row_scales->data);
  return fused;
}

}  // namespace

void submit_fused_norm(CallBuilder& builder, const RmsNorm& norm, const Parts* parts) {
  const Argument& send = builder.send;
  const Argument part =
      parts != nullptr ? one_part(builder, *parts, builder.recv.buffer.count) : send;
  const FusedNorm fused =
      check_fused_norm(builder.check, send, parts != nullptr ? part : send, builder.recv, norm);
  Call& call = builder.call;
  call.type = send.is_absent() ? fused.type : send.buffer.type;
  call.count = part.buffer.count;
  call.in_place = send.overlaps(builder.recv);
  call.norm = or_resource_error([&] { return std::make_shared<const FusedNorm>(fused); });
  if (parts != nullptr) set_parts(call, *parts, fused.type, part.buffer.bytes());
  builder.submit(signature_of(fused, call.type, call.parts.get()));
}

void check_norm_memory(Backend& backend, const FusedNorm& norm, const Stream& stream) {
  const auto check = [&](const char* name, const void* data, std::size_t bytes) {
    if (data != nullptr && bytes != 0) backend.check_buffer(name, data, bytes, &stream);
  };
  check("weight", norm.weight, norm.row_bytes());
  check("residual", norm.residual, norm.rows * norm.row_bytes());
  check("scale", norm.scale_address, sizeof(float));
  check("row_scales", norm.row_scales, norm.rows * sizeof(float));
}

}  // namespace allfold::comm
