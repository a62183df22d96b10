__kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void contraction_simt(__global const float* x, __global const float* w, __global float* out) {
  const int block = get_group_id(0), thread = get_local_id(0);
  __local float a_tiles[80] __attribute__((aligned(64)));
  __local float b_tiles[80] __attribute__((aligned(64)));
  const int row_tile = (block >> 1);
  const int column_tile = (block & 1);
  float2 a_held[1];
  a_held[0] = (float2)(0.0f);
  float2 b_held[1];
  b_held[0] = (float2)(0.0f);
  const int thread_row = (thread >> 3);
  const int thread_column = (thread & 7);
  float left[2];
  float2 right[2];
  float2 acc[1];
  acc[0] = (float2)(0.0f);
  // Fill the pipeline.
  if (thread < 32) {
    const int number = thread;
    const int line = ((row_tile * 16 + (number >> 1)) < 29 ? (row_tile * 16 + (number >> 1)) : 29);
    float2 x_in = *(__global float2*)&x[line * 16 + (number & 1) * 2];
    a_held[0] = x_in;
  }
  if (thread < 32) {
    const int number_2 = thread;
    const int line_2 = column_tile * 16 + (number_2 >> 1);
    float2 w_in = *(__global float2*)&w[line_2 * 16 + (number_2 & 1) * 2];
    b_held[0] = w_in;
  }
  if (thread < 32) {
    const int number_3 = thread;
    float2 fetched = a_held[0];
    a_tiles[(number_3 & 1) * 40 + (number_3 >> 1)] = fetched.s0;
    a_tiles[(number_3 & 1) * 40 + (number_3 >> 1) + 20] = fetched.s1;
  }
  if (thread < 32) {
    const int number_4 = thread;
    float2 fetched_2 = b_held[0];
    b_tiles[(number_4 & 1) * 40 + (number_4 >> 1)] = fetched_2.s0;
    b_tiles[(number_4 & 1) * 40 + (number_4 >> 1) + 20] = fetched_2.s1;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  float a_tiles_in = a_tiles[thread_row];
  left[0] = a_tiles_in;
  float2 b_tiles_in = *(__local float2*)&b_tiles[thread_column * 2];
  right[0] = b_tiles_in;
  #pragma unroll 1
  for (int step = 0; step < 4; ++step) {
    if (step < 3) {
      const int loaded_step = step + 1;
      if (thread < 32) {
        const int number_5 = thread;
        const int line_3 = ((row_tile * 16 + (number_5 >> 1)) < 29 ? (row_tile * 16 + (number_5 >> 1)) : 29);
        float2 x_in_2 = *(__global float2*)&x[line_3 * 16 + loaded_step * 4 + (number_5 & 1) * 2];
        a_held[0] = x_in_2;
      }
      if (thread < 32) {
        const int number_6 = thread;
        const int line_4 = column_tile * 16 + (number_6 >> 1);
        float2 w_in_2 = *(__global float2*)&w[line_4 * 16 + loaded_step * 4 + (number_6 & 1) * 2];
        b_held[0] = w_in_2;
      }
    }
    #pragma unroll
    for (int part = 0; part < 3; ++part) {
      float a_tiles_in_2 = a_tiles[part * 20 + thread_row + 20];
      left[((part + 1) & 1)] = a_tiles_in_2;
      float2 b_tiles_in_2 = *(__local float2*)&b_tiles[part * 20 + thread_column * 2 + 20];
      right[((part + 1) & 1)] = b_tiles_in_2;
      acc[0] = (float2)(left[(part & 1)]) * right[(part & 1)] + acc[0];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (thread < 32) {
      const int number_7 = thread;
      float2 fetched_3 = a_held[0];
      a_tiles[(number_7 & 1) * 40 + (number_7 >> 1)] = fetched_3.s0;
      a_tiles[(number_7 & 1) * 40 + (number_7 >> 1) + 20] = fetched_3.s1;
    }
    if (thread < 32) {
      const int number_8 = thread;
      float2 fetched_4 = b_held[0];
      b_tiles[(number_8 & 1) * 40 + (number_8 >> 1)] = fetched_4.s0;
      b_tiles[(number_8 & 1) * 40 + (number_8 >> 1) + 20] = fetched_4.s1;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float a_tiles_in_3 = a_tiles[thread_row];
    left[0] = a_tiles_in_3;
    float2 b_tiles_in_3 = *(__local float2*)&b_tiles[thread_column * 2];
    right[0] = b_tiles_in_3;
    acc[0] = (float2)(left[1]) * right[1] + acc[0];
  }
  const int row = row_tile * 16 + thread_row;
  if (row < 30) {
    *(__global float2*)&out[row * 32 + column_tile * 16 + thread_column * 2] = acc[0];
  }
}
