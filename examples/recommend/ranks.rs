//! The same run on a store that spans ranks. Each has its share of the rows, and runs its share of the workers.
//!
//! Every rank reads the ratings. Rank 0 fetches what it needs to evaluate and to recommend, and reports.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use rayon::prelude::*;
use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreSnapshot, Transport, fail_across};

use crate::checkpoint::Identity;
use crate::model::{self, Model};
use crate::ratings::Rating;
use crate::server::Server;
use crate::settings::Settings;
use crate::training;

pub struct Job<'a> {
    pub world: &'a mut dyn Transport,
    pub settings: &'a Settings,
    pub identity: &'a Identity,
    pub server: &'a Server<'a>,
    pub bar: &'a ProgressBar,
}

impl Job<'_> {
    /// Returns the signal that stopped it early, if one did.
    pub fn run(
        mut self,
        training: Vec<Rating>,
        held_out: &[Rating],
        report: &mut impl Write,
        caught: impl Fn() -> Option<i32>,
    ) -> Result<Option<i32>> {
        let Self { settings, bar, .. } = self;
        self.check_same_run()?;
        let mut folder = settings
            .checkpoint
            .as_deref()
            .map(StoreFolder::open)
            .transpose()?;
        let store = self.start(folder.as_ref(), report)?;
        let model = Model::new(settings, &training, |name| store.table(name))?;

        let mut saved = self.save(&mut folder, &store)?;
        let signal = training::for_each_batch(settings, training, &store, bar, |batch, ended| {
            self.step(&store, &model, batch)?;
            if let Some(epoch) = ended
                && let Some(snapshot) = self.fetch_to_report(&store, &model, held_out)?
            {
                let error = model.error(&snapshot, held_out)?;
                bar.set_message(self.recommend(&model, &snapshot)?);
                bar.suspend(|| writeln!(report, "epoch {epoch}: held-out error {error:.4}"))?;
            }
            // Clocks and signals differ between ranks, and what the ranks do must not.
            let is_due = saved.elapsed() >= settings.checkpoint_every;
            let all = self.gather(&[is_due.into(), caught().unwrap_or(0) as u8])?;
            if all[0][0] == 1 {
                saved = self.save(&mut folder, &store)?;
            }
            Ok(all
                .iter()
                .map(|rank| rank[1].into())
                .find(|&signal| signal != 0))
        })?;
        self.save(&mut folder, &store)?;
        bar.finish_and_clear();
        if signal.is_some() {
            let _ = writeln!(
                report,
                "stopped and saved at step {}",
                store.snapshot().step()
            );
            return Ok(signal);
        }

        if let Some(snapshot) = self.fetch_to_report(&store, &model, held_out)? {
            writeln!(report, "{}", self.recommend(&model, &snapshot)?)?;
            writeln!(report, "rmse: {:.4}", model.error(&snapshot, held_out)?)?;
        }
        let digest = model::digest(&store.snapshot(), |table| {
            let ids = self.gather(bytemuck::cast_slice(&store.snapshot().ids(table)?))?;
            let mut ids: Vec<u64> = bytemuck::pod_collect_to_vec(&ids.concat());
            ids.sort_unstable();
            ids.retain(|_| self.leads());
            let rows = store
                .fetch_across(self.world, [(table, &ids[..])])?
                .lookup(table, &ids)?;
            Ok((ids, rows))
        })?;
        writeln!(report, "digest: {digest}")?;
        Ok(None)
    }

    fn leads(&self) -> bool {
        self.world.rank() == 0
    }

    /// Every rank's `bytes`.
    fn gather(&mut self, bytes: &[u8]) -> tensorhold::Result<Vec<Vec<u8>>> {
        self.world
            .all_to_all(vec![bytes.to_vec(); self.world.size()])
    }

    /// A step compares the ranks' stores. This compares all else that decides what they do.
    fn check_same_run(&mut self) -> Result<()> {
        let saves = (
            "--checkpoint:",
            self.settings.checkpoint.is_some().to_string(),
        );
        for (name, value) in self.identity.entries.iter().chain([&saves]) {
            let all = self.gather(value.as_bytes())?;
            if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
                let [theirs, first] = [rank, 0].map(|rank| String::from_utf8_lossy(&all[rank]));
                bail!(
                    "rank {rank} has {name} {theirs}, and rank 0 has {first}; all need the same ratings and flags"
                );
            }
        }
        Ok(())
    }

    fn start(
        &mut self,
        folder: Option<&StoreFolder>,
        report: &mut impl Write,
    ) -> Result<EmbeddingStore> {
        let has_a_save = !folder
            .map_or(Ok(Vec::new()), StoreFolder::steps)?
            .is_empty();
        let Some(path) = self.settings.checkpoint.as_ref().filter(|_| has_a_save) else {
            return model::add_tables(
                EmbeddingStore::sharded(self.settings.seed, self.world)?,
                self.settings,
            );
        };
        let store = EmbeddingStore::restore_across(self.world, path, None)?;
        let checked = self.identity.check(&store.snapshot());
        checked.with_context(|| format!("cannot resume from {}", path.display()))?;
        writeln!(report, "resuming at step {}", store.snapshot().step())?;
        Ok(store)
    }

    fn step(&mut self, store: &EmbeddingStore, model: &Model, batch: &[Rating]) -> Result<()> {
        let shares = training::shares(self.settings, batch);
        let ours = Vec::from_iter(shares.skip(self.world.rank()).step_by(self.world.size()));
        let (users, items) = model::ids(ours.iter().flat_map(|(_, share)| *share));
        model.fetch(store, self.world, &users, &items)?;
        let learnt = ours
            .into_par_iter()
            .try_for_each(|(key, share)| model.learn(store.writer(key), share));
        learnt.map_err(|error| fail_across(self.world, error))?;
        store.step_across(self.world, None)?;
        Ok(())
    }

    /// No rank has the whole table for `top_k` to search, so this chooses among the rows that have been fetched.
    fn recommend(&self, model: &Model, fetched: &StoreSnapshot) -> Result<String> {
        self.server.choose(
            model,
            fetched,
            &model.known(fetched, &self.server.unrated()),
        )
    }

    /// On rank 0, a snapshot that has the rows of the `held_out` ratings and of a recommendation.
    fn fetch_to_report(
        &mut self,
        store: &EmbeddingStore,
        model: &Model,
        held_out: &[Rating],
    ) -> Result<Option<StoreSnapshot>> {
        let (mut users, mut items) = Default::default();
        if self.leads() {
            (users, items) = model::ids(held_out);
            users.push(self.server.user);
            items.extend(self.server.unrated());
        }
        let snapshot = model.fetch(store, self.world, &users, &items)?;
        Ok(self.leads().then_some(snapshot))
    }

    /// Between two steps, since MPI takes calls from one thread. Returns when it ended.
    fn save(
        &mut self,
        folder: &mut Option<StoreFolder>,
        store: &EmbeddingStore,
    ) -> Result<Instant> {
        if let Some(folder) = folder {
            folder.save_across(self.world, &store.snapshot(), self.identity.entries.clone())?;
        }
        Ok(Instant::now())
    }
}
