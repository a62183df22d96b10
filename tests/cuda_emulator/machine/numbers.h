// Number formats, and the instructions on single registers.

struct Format { int bytes, fraction_bits, bias; u32 largest; };  // `largest` is the last finite code

static Format format_of(Type type) {
  switch (type) {
    case f16: return {2, 10, 15, 0x7bff};
    case bf16: return {2, 7, 127, 0x7f7f};
    case e4m3: return {1, 3, 7, 0x7e};
    case e5m2: return {1, 2, 15, 0x7b};
    case int8: case uint8: return {1};
    default: return {4};
  }
}

static double power_of_two(int exponent) { return bits_as<double>((u64)(exponent + 1023) << 52); }
static int exponent_of(double value) { return (int)(bits_as<u64>(value) >> 52 & 0x7ff) - 1023; }

// Of the low bits of `code`.
double decode(Type type, u32 code) {
  switch (type) {
    case f32: return bits_as<float>(code);
    case tf32: return bits_as<float>(code & 0xffffe000u);
    case s32: return (int)code;
    case int8: return (signed char)code;
    case uint8: return (u8)code;
    default: break;
  }
  const Format format = format_of(type);
  const u32 sign = 1u << (8 * format.bytes - 1), size = code & (sign - 1), one = 1u << format.fraction_bits;
  const int exponent = size >> format.fraction_bits;
  double value = exponent ? one + (size & (one - 1)) : 2 * size;
  value *= power_of_two(exponent - format.bias - format.fraction_bits);
  if (size > format.largest) value = size == format.largest + 1 && type != e4m3 ? INFINITY : NAN;
  return code & sign ? -value : value;
}

// As a float, to the nearest, with ties to even.
u32 encode(Type type, double value, bool saturates) {
  if (type == f32) return bits_as<u32>((float)value);
  const Format format = format_of(type);
  const u32 sign = 1u << (8 * format.bytes - 1);
  if (value != value) return sign - 1;
  const double size = fmin(fabs(value), 0x1p200);
  const int exponent = exponent_of(fmax(size, power_of_two(1 - format.bias)));
  u32 code = (exponent + format.bias - 1) << format.fraction_bits;
  code += (u32)rint(size * power_of_two(format.fraction_bits - exponent));
  if (code > format.largest) code = format.largest + !saturates;
  return code | (__builtin_signbit(value) ? sign : 0);
}

static bool is_finite(u32 a) { return (a & 0x7f800000u) != 0x7f800000u; }
static u32 nearest_tf32_even(u32 a) { return is_finite(a) ? (a + 0xfff + (a >> 13 & 1)) & 0xffffe000u : a; }
u32 nearest_tf32_away(u32 a) { return is_finite(a) ? (a + 0x1000) & 0xffffe000u : a; }
u32 flushed(u32 a) { return a & 0x7f800000u ? a : a & 0x80000000u; }

u32 extremum(bool is_maximum, u32 a, u32 b) {
  const float x = bits_as<float>(a), y = bits_as<float>(b);
  if (x != x || y != y) return 0x7fffffff;
  if (x == y) return is_maximum ? a & b : a | b;  // -0 is below +0
  return (x > y) == is_maximum ? a : b;
}

u32 fma_pairs(Type type, u32 a, u32 b, u32 c) {
  auto half = [&](int n) { return encode(type, decode(type, a >> n) * decode(type, b >> n) + decode(type, c >> n)); };
  return half(0) | half(16) << 16;
}

u32 lop3(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

u32 prmt(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u32 byte = ((u64)b << 32 | a) >> (selectors & 7) * 8 & 0xff;
    result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}
