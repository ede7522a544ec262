//! Recommendations for one user, from whichever step is the newest.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use tensorhold::embedding::{EmbeddingStore, StoreSnapshot};

use crate::model::Model;
use crate::ratings::{Ratings, id_of};

const SHOWN: usize = 5;
const BETWEEN_REQUESTS: Duration = Duration::from_millis(10);

pub struct Server<'a> {
    pub user: u64,
    name: &'a str,
    /// The items that the user has not rated, in ascending order.
    pub candidates: Vec<u64>,
    items: &'a HashMap<u64, String>,
}

impl<'a> Server<'a> {
    pub fn new(ratings: &'a Ratings, name: Option<&str>) -> Result<Self> {
        let first = ratings.all.first().context("there are no ratings")?;
        let user = name.map_or(first.user, |name| id_of(name.as_bytes()));
        let unknown = || format!("the user {:?} has no rating", name.unwrap_or_default());
        let name = ratings.users.get(&user).with_context(unknown)?;
        let theirs = ratings.all.iter().filter(|rating| rating.user == user);
        let rated = HashSet::<u64>::from_iter(theirs.map(|rating| rating.item));
        let mut candidates = Vec::from_iter(
            ratings
                .items
                .keys()
                .copied()
                .filter(|item| !rated.contains(item)),
        );
        candidates.sort_unstable();
        Ok(Self {
            user,
            name,
            candidates,
            items: &ratings.items,
        })
    }

    /// The user's row and the items' rows are of one step, whatever training does meanwhile.
    pub fn recommend(&self, model: &Model, snapshot: &StoreSnapshot) -> Result<String> {
        let predicted = model.predict(snapshot, self.user, &self.candidates)?;
        let mut ranked = Vec::from_iter(predicted.into_iter().zip(&self.candidates));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let best = ranked
            .iter()
            .take(SHOWN)
            .map(|(rating, item)| format!("{} ({rating:.1})", self.items[item].escape_debug()));
        let best = Vec::from_iter(best).join(", ");
        let best = if best.is_empty() {
            "every item is rated"
        } else {
            &best
        };
        Ok(format!(
            "for {} at step {}: {best}",
            self.name.escape_debug(),
            snapshot.step()
        ))
    }

    /// Shows recommendations on `bar` until `train` has ended, and counts them.
    pub fn serve_during<R>(
        &self,
        model: &Model,
        store: &EmbeddingStore,
        bar: &ProgressBar,
        train: impl FnOnce() -> Result<R>,
    ) -> Result<(R, usize)> {
        let (training, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let serving = scope.spawn(move || {
                let mut answers = 0;
                loop {
                    bar.set_message(self.recommend(model, &store.snapshot())?);
                    answers += 1;
                    if ended.recv_timeout(BETWEEN_REQUESTS) == Err(RecvTimeoutError::Disconnected) {
                        return Ok(answers);
                    }
                }
            });
            let trained = train();
            drop(training);
            let served: Result<_> = serving.join().expect("serving does not panic");
            Ok((trained?, served?))
        })
    }
}
