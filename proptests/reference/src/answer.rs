//! One comparable form for the result of every operation.

use ordered_float::OrderedFloat;
use tensorhold::{Error, Tensor};

use crate::Pick;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Answer {
    /// `()` or `None`.
    Nothing,
    Bool(bool),
    Number(OrderedFloat<f64>),
    Text(String),
    List(Vec<Answer>),
    /// An error, by the name of its variant.
    Refused(String),
}

impl Answer {
    pub fn refused(variant: &str) -> Self {
        Self::Refused(variant.into())
    }

    pub fn list<T: ToAnswer>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(|item| item.answer()).collect())
    }

    /// The items of a list.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            other => panic!("{other:?} is not a list"),
        }
    }
}

pub trait ToAnswer {
    fn answer(&self) -> Answer;
}

macro_rules! answers {
    ($($(for[$($generics:tt)*])? |$value:ident: $type:ty| $answer:expr;)*) => {$(
        impl<$($($generics)*)?> ToAnswer for $type {
            fn answer(&self) -> Answer {
                let $value = self;
                $answer
            }
        }
    )*};
}

answers! {
    |answer: Answer| answer.clone();
    |_unit: ()| Answer::Nothing;
    |flag: bool| Answer::Bool(*flag);
    |number: f64| Answer::Number(OrderedFloat(*number));
    |number: OrderedFloat<f64>| Answer::Number(*number);
    |number: u8| f64::from(*number).answer();
    |number: u32| f64::from(*number).answer();
    |number: i64| (*number as f64).answer();
    |number: u64| (*number as f64).answer();
    |number: usize| (*number as f64).answer();
    |text: str| Answer::Text(text.into());
    |text: String| Answer::Text(text.clone());
    |scalar: Tensor| crate::number::<{ u8::MAX }>(scalar).answer();
    |error: Error| Answer::Refused(format!("{error:?}").chars().take_while(char::is_ascii_alphabetic).collect());
    for[const N: u8] |pick: Pick<N>| pick.0.answer();
    for[T: ToAnswer + ?Sized] |value: &T| T::answer(value);
    for[T: ToAnswer] |value: Option<T>| value.as_ref().map_or(Answer::Nothing, T::answer);
    for[T: ToAnswer] |items: Vec<T>| Answer::list(items);
    for[T: ToAnswer] |result: Result<T, Error>| result.as_ref().map_or_else(Error::answer, T::answer);
    for[T: ToAnswer] |result: Result<T, &str>| result.as_ref().map_or_else(|e| Answer::refused(e), T::answer);
    for[A: ToAnswer, B: ToAnswer] |pair: (A, B)| Answer::list([pair.0.answer(), pair.1.answer()]);
}
