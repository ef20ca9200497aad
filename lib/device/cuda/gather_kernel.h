#pragma once

namespace tensorferry::device {

inline constexpr const char* kGatherName = "tensorferry_gather";

// Gathers `count` units of a tensor into `packed`, or scatters them from there, starting with unit
// `first`. Each thread moves one unit of 1, 2, 4, 8 or 16 bytes. It is PTX, which the driver
// compiles for whatever GPU it has, so the build needs no CUDA compiler.
//
// `plan` has three 64-bit words for each axis, innermost first: its count, its step in bytes, and
// the offset within `plan` of its list of pages, or 0. A count of 0 ends the axes.
inline constexpr const char* kGatherPtx = R"(
.version 6.0
.target sm_52
.address_size 64

.visible .entry tensorferry_gather(.param .u64 tensor, .param .u64 packed, .param .u64 plan,
                                    .param .u64 first, .param .u64 count, .param .u64 unit,
                                    .param .u64 gather)
{
  .reg .pred %p;
  .reg .u32 %block, %width, %thread;
  .reg .u64 %index, %n, %unit, %flat, %at, %plan, %axis, %place, %table, %from, %to, %low, %high;

  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %thread, %block, %width, %thread;
  cvt.u64.u32 %index, %thread;
  ld.param.u64 %n, [count];
  setp.ge.u64 %p, %index, %n;
  @%p ret;

  ld.param.u64 %unit, [unit];
  ld.param.u64 %flat, [packed];
  cvta.to.global.u64 %flat, %flat;
  mad.lo.u64 %flat, %index, %unit, %flat;
  ld.param.u64 %n, [first];
  add.u64 %index, %index, %n;
  ld.param.u64 %at, [tensor];
  cvta.to.global.u64 %at, %at;
  ld.param.u64 %plan, [plan];
  cvta.to.global.u64 %plan, %plan;
  mov.u64 %axis, %plan;

NEXT_AXIS:
  ld.global.u64 %n, [%axis];
  setp.eq.u64 %p, %n, 0;
  @%p bra FOUND;
  rem.u64 %place, %index, %n;
  div.u64 %index, %index, %n;
  ld.global.u64 %table, [%axis+16];
  setp.ne.u64 %p, %table, 0;
  @%p add.u64 %table, %table, %plan;
  @%p mad.lo.u64 %table, %place, 8, %table;
  @%p ld.global.u64 %place, [%table];
  ld.global.u64 %n, [%axis+8];
  mad.lo.u64 %at, %place, %n, %at;
  add.u64 %axis, %axis, 24;
  bra NEXT_AXIS;

FOUND:
  ld.param.u64 %n, [gather];
  setp.ne.u64 %p, %n, 0;
  selp.u64 %from, %at, %flat, %p;
  selp.u64 %to, %flat, %at, %p;
  setp.eq.u64 %p, %unit, 16;
  @%p ld.global.v2.u64 {%low, %high}, [%from];
  @%p st.global.v2.u64 [%to], {%low, %high};
  @%p ret;
  setp.eq.u64 %p, %unit, 8;
  @%p ld.global.u64 %low, [%from];
  @%p st.global.u64 [%to], %low;
  setp.eq.u64 %p, %unit, 4;
  @%p ld.global.u32 %low, [%from];
  @%p st.global.u32 [%to], %low;
  setp.eq.u64 %p, %unit, 2;
  @%p ld.global.u16 %low, [%from];
  @%p st.global.u16 [%to], %low;
  setp.eq.u64 %p, %unit, 1;
  @%p ld.global.u8 %low, [%from];
  @%p st.global.u8 [%to], %low;
  ret;
}
)";

}  // namespace tensorferry::device
