//! The rows that score highest against some queries, found exactly by a pass over the table.
//!
//! | Module | Job |
//! |---|---|
//! | `top_k` | the call, and its result |
//! | `best` | one query's best rows so far |
//! | `scoring` | a row's exact score, and the loop for a few queries |
//! | `screening` | the loop for many queries, which finds the few rows that are worth an exact score |
//! | `integers` | the same for a few queries against 8-bit rows |

mod best;
mod integers;
mod scoring;
mod screening;
mod top_k;

pub use scoring::Metric;
pub use top_k::TopK;
