//! What each operator does to each type: lift an element into an accumulator, combine two
//! accumulators, and finish one. `symwin/reduce.cuh` is the GPU's form.

use std::marker::PhantomData;

use super::float::{Float, Wide};

pub trait Reduction {
    type Element: Copy;
    type Acc: Copy;
    fn lift(x: Self::Element, ranks: Ranks) -> Self::Acc;
    /// Applies the scale of `rank`, in a reduction that has scales.
    #[inline(always)]
    fn scale(acc: Self::Acc, _scales: &[u64], _rank: usize) -> Self::Acc {
        acc
    }
    fn combine(a: Self::Acc, b: Self::Acc) -> Self::Acc;
    fn finish(acc: Self::Acc, ranks: Ranks) -> Self::Element;
}

/// The number of ranks, in the forms that the average needs.
#[derive(Clone, Copy)]
pub struct Ranks {
    count: u16,
    power_of_two: f32,
}

impl Ranks {
    #[inline(always)]
    pub fn new(count: usize) -> Self {
        Self { count: count as u16, power_of_two: count.next_power_of_two() as f32 }
    }
}

pub struct Sum<T>(PhantomData<T>);
pub struct Prod<T>(PhantomData<T>);
pub struct Min<T>(PhantomData<T>);
pub struct Max<T>(PhantomData<T>);
pub struct Avg<T>(PhantomData<T>);

/// A scale is the bits of an accumulator.
pub struct ScaledSum<T>(PhantomData<T>);

impl<T: Copy, A: Copy> Reduction for ScaledSum<T>
where
    Sum<T>: Reduction<Element = T, Acc = A>,
    Prod<T>: Reduction<Acc = A>,
{
    type Element = T;
    type Acc = A;
    #[inline(always)]
    fn lift(x: T, ranks: Ranks) -> A {
        Sum::<T>::lift(x, ranks)
    }
    #[inline(always)]
    fn scale(acc: A, scales: &[u64], rank: usize) -> A {
        // SAFETY: an accumulator of a sum is a number of at most 8 bytes, and the host is little-endian.
        Prod::<T>::combine(acc, unsafe { std::mem::transmute_copy(&scales[rank]) })
    }
    #[inline(always)]
    fn combine(a: A, b: A) -> A {
        Sum::<T>::combine(a, b)
    }
    #[inline(always)]
    fn finish(acc: A, ranks: Ranks) -> T {
        Sum::<T>::finish(acc, ranks)
    }
}

macro_rules! reduction {
    ([$($generics:tt)*] $name:ident<$element:ty> in $acc:ty, lift $lift:expr, finish $finish:expr,
     combine $combine:expr) => {
        impl<$($generics)*> Reduction for $name<$element> {
            type Element = $element;
            type Acc = $acc;
            #[inline(always)]
            fn lift(x: $element, ranks: Ranks) -> $acc {
                let lift: fn($element, Ranks) -> $acc = $lift;
                lift(x, ranks)
            }
            #[inline(always)]
            fn combine(a: $acc, b: $acc) -> $acc {
                let combine: fn($acc, $acc) -> $acc = $combine;
                combine(a, b)
            }
            #[inline(always)]
            fn finish(acc: $acc, ranks: Ranks) -> $element {
                let finish: fn($acc, Ranks) -> $element = $finish;
                finish(acc, ranks)
            }
        }
    };
}

macro_rules! float_reductions {
    ($($name:ident: $combine:expr;)*) => {$(
        reduction!([F: Float] $name<F> in F::Wide,
            lift |x, _| x.widen(), finish |acc, _| F::narrow(acc), combine $combine);
    )*};
}

float_reductions! {
    Sum: |a, b| a + b;
    Prod: |a, b| a * b;
    Min: |a, b| if a == b { a.order_equal(b).0 } else if a.is_nan() | (a < b) { a } else { b };
    Max: |a, b| if a == b { a.order_equal(b).1 } else if a.is_nan() | (a > b) { a } else { b };
}

// The sum is kept twice: as it is, and scaled down so that it cannot overflow.
reduction!([F: Float] Avg<F> in [F::Wide; 2],
    lift |x, ranks| [x.widen(), x.widen() * (1.0 / ranks.power_of_two).into()],
    finish |[plain, scaled], ranks| {
        let (sum, scale) = if plain.is_finite() { (plain, 1.0) } else { (scaled, ranks.power_of_two) };
        F::narrow(sum / f32::from(ranks.count).into() * scale.into())
    },
    combine |a, b| [a[0] + b[0], a[1] + b[1]]
);

macro_rules! integer_reductions {
    ($($int:ty => $wide:ty),*) => {$(
        integer_reductions!(@plain $int; Sum wrapping_add, Prod wrapping_mul, Min min, Max max);
        reduction!([] Avg<$int> in $wide,
            lift |x, _| x.into(),
            finish |sum, ranks| (sum / <$wide>::from(ranks.count)) as $int,
            combine |a, b| a + b);
    )*};
    (@plain $int:ty; $($name:ident $method:ident),*) => {$(
        reduction!([] $name<$int> in $int, lift |x, _| x, finish |x, _| x, combine <$int>::$method);
    )*};
}

integer_reductions!(i8 => i32, u8 => u32, i32 => i64, u32 => u64, i64 => i128, u64 => u128);
