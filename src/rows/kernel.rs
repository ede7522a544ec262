//! Loops over rows, written so that every instruction set gives the same bits.
//!
//! The loops are plain Rust, inlined into [`dispatch`], which compiles them once for each
//! instruction set and picks one at run time. Rust never reorders floating-point arithmetic or
//! fuses a multiply with an add, so vectorising cannot change a result. Sums across a row are
//! where order would matter: they keep [`LANES`] partial sums, whatever the register width, and
//! fold them in a fixed order.

use pulp::{Arch, Simd, WithSimd};

use super::Float;
use crate::sync::with_enough_stack;

pub(crate) const LANES: usize = 16;

/// Runs `work` with the vector instructions of `arch`. Mark it, and all it calls,
/// `#[inline(always)]`: what is not inlined gets the baseline instructions.
#[inline(always)]
pub(crate) fn dispatch<R>(arch: Arch, work: impl FnOnce() -> R) -> R {
    struct Work<F>(F);

    impl<R, F: FnOnce() -> R> WithSimd for Work<F> {
        type Output = R;

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) -> R {
            (self.0)()
        }
    }

    with_enough_stack(
        #[inline(always)]
        || arch.dispatch(Work(work)),
    )
}

/// Every instruction set that this processor has.
#[cfg(all(test, not(tensorhold_model)))]
pub(crate) fn instruction_sets() -> Vec<Arch> {
    let mut sets = vec![Arch::new()];
    #[cfg(target_arch = "x86_64")]
    sets.extend(pulp::x86::V3::try_new().map(Arch::V3));
    sets.push(Arch::Scalar);
    sets
}

#[inline(always)]
pub(crate) fn dot<T: Float>(a: &[T], b: &[T]) -> T {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [T::zero(); LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    let tail = a_tail.iter().zip(b_tail);
    tail.fold(fold(&lanes), |sum, (&a, &b)| sum + a * b)
}

/// `a·a`, `a·b` and `b·b` with the bits of [`dot`], in one pass over whole lanes.
#[inline(always)]
pub(crate) fn gram<T: Float>(a: &[T], b: &[T]) -> [T; 3] {
    let [mut aa, mut ab, mut bb] = [[T::zero(); LANES]; 3];
    for (a, b) in (a.as_chunks::<LANES>().0.iter()).zip(b.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            aa[lane] += a[lane] * a[lane];
            ab[lane] += a[lane] * b[lane];
            bb[lane] += b[lane] * b[lane];
        }
    }
    [fold(&aa), fold(&ab), fold(&bb)]
}

/// [`add_lanes`], not inlined: seeing its tree, the optimiser narrows the loop that feeds it to two lanes.
#[inline(never)]
fn fold<T: Float>(lanes: &[T; LANES]) -> T {
    add_lanes(lanes)
}

/// Adds the lanes, halving their number at each step.
#[inline(always)]
pub(crate) fn add_lanes<T: Float>(lanes: &[T; LANES]) -> T {
    let eight: [T; 8] = std::array::from_fn(|i| lanes[i] + lanes[i + 8]);
    let four: [T; 4] = std::array::from_fn(|i| eight[i] + eight[i + 4]);
    (four[0] + four[2]) + (four[1] + four[3])
}

/// Sets each `out[i]` to `f(out[i], a[i])`.
#[inline(always)]
pub(crate) fn zip<T: Float>(out: &mut [T], a: &[T], f: impl Fn(T, T) -> T) {
    zip2(out, a, a, |out, a, _| f(out, a));
}

/// Sets each `out[i]` to `f(out[i], a[i], b[i])`.
#[inline(always)]
pub(crate) fn zip2<T: Float>(out: &mut [T], a: &[T], b: &[T], f: impl Fn(T, T, T) -> T) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = f(*out, a, b);
    }
}

#[inline(always)]
pub(crate) fn all_finite<T: Float>(values: &[T]) -> bool {
    // No early exit, so that it vectorises.
    values
        .iter()
        .fold(true, |all, value| all & value.is_finite())
}

pub(crate) fn largest_magnitude<T: Float>(values: &[T]) -> T {
    values
        .iter()
        .fold(T::zero(), |max, value| max.max(value.abs()))
}

/// Whether a sum of squares has neither overflowed nor lost precision to underflow.
#[inline(always)]
pub(crate) fn well_scaled<T: Float>(squares: T) -> bool {
    (T::min_positive_value() / T::epsilon()..=T::max_value() * T::epsilon()).contains(&squares)
}

/// The Euclidean norm, for values of any magnitude. It is not finite if one of them is not.
#[inline(always)]
pub(crate) fn norm<T: Float>(values: &[T]) -> f64 {
    let squares = dot(values, values);
    if well_scaled(squares) {
        return squares.widen().sqrt();
    }
    let scale = largest_magnitude(values).widen().max(f64::MIN_POSITIVE);
    let scaled = values.iter().map(|value| value.widen() / scale);
    scale * scaled.map(|value| value * value).sum::<f64>().sqrt()
}

pub(crate) fn same_bits<T: Float>(a: &[T], b: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(a) == bytemuck::cast_slice::<T, u8>(b)
}

/// Moves the change `copy - start` onto `current`, unless `current` still is `start`.
pub(crate) fn rebase<T: Float>(copy: &mut [T], start: &[T], current: &[T]) {
    if same_bits(start, current) {
        return;
    }
    let half = T::narrow(0.5);
    zip2(copy, start, current, |copy, start, current| {
        let change = copy - start;
        if change.is_finite() {
            current + change
        } else {
            (current * half + (copy * half - start * half)) / half
        }
    });
}

/// Asks the processor to start loading `values`. It does nothing on processors other than x86-64 and aarch64.
///
/// Where a cache line has 128 bytes, as on Apple's processors, each line is asked for twice.
#[inline(always)]
pub(crate) fn prefetch<T>(values: &[T]) {
    let bytes = values.as_ptr_range();
    let mut line = bytes.start.map_addr(|address| address & !63);
    while line < bytes.end {
        prefetch_line(line);
        line = line.wrapping_byte_add(64);
    }
}

/// Scattered lines are prefetched this many at a time, in a loop that does nothing else. A prefetch does not retire until
/// its page has been found, so only those that are close together in the program look for their pages at once.
pub(crate) const BURST: usize = 32;

/// Like [`prefetch`], for the cache line that has `address`.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn prefetch_line<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has this instruction, and it accesses no memory.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: every aarch64 processor has this instruction. It is a hint, which changes no memory and
    // does not fault, whatever the address is.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", not(miri)))))]
    let _ = address;
}

/// Like [`prefetch_line`], for a line that is about to be written. It also takes the line from other cores.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn prefetch_line_to_write<T>(address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: it accesses no memory. AMD's have always had it, and Intel's have it or take it for no
    // operation since the Core 2. An older one would stop the process.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: every aarch64 processor has this instruction. It is a hint, which changes no memory and
    // does not fault, whatever the address is.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
    prefetch_line(address);
}
