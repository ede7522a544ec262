//! Exact top-k search: finds the rows that score highest against some queries, by scanning the
//! whole table.
//!
//! A query's *floor* is the score of its `k`th best row so far. To *screen* a row is to compute a
//! cheap approximate score with a bound on its error, and to skip the exact score if the row cannot
//! reach the floor.
//!
//! | Module | Job |
//! |---|---|
//! | `top_k` | the call, and its result |
//! | `best` | one query's best rows so far |
//! | `scoring` | a row's exact score, and the loop for a few queries |
//! | `screening` | screening for many queries, by a matrix product |
//! | `integers` | screening for a few queries against 8-bit rows |

mod best;
mod integers;
mod scoring;
mod screening;
mod top_k;

pub use scoring::Metric;
pub use top_k::TopK;
