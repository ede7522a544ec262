//! Models whose allowed outcomes come from a sequential reference model.

use std::collections::BTreeSet;
use std::sync::Arc;

use tensorhold_reference::{Answer, OpOf, Outcome, Reference, SetupOf, Subject, allowed_outcomes};

use crate::Model;

/// A subject as it stands when its threads start, and the queries made once they have ended.
pub struct Scene<S: Subject> {
    pub(crate) component: &'static str,
    setup: SetupOf<S>,
    prelude: Vec<OpOf<S>>,
    afterwards: Vec<OpOf<S>>,
}

impl<S: Subject> Clone for Scene<S> {
    fn clone(&self) -> Self {
        Self {
            component: self.component,
            setup: self.setup.clone(),
            prelude: self.prelude.clone(),
            afterwards: self.afterwards.clone(),
        }
    }
}

impl<S: Subject> Scene<S> {
    /// A new subject, which is inspected in full afterwards. `component` starts the models' names.
    pub fn new(component: &'static str, setup: SetupOf<S>) -> Self {
        Self {
            component,
            setup,
            prelude: Vec::new(),
            afterwards: S::Model::inspection(),
        }
    }

    /// This scene once `ops` have also been performed.
    pub fn after(&self, ops: impl IntoIterator<Item = OpOf<S>>) -> Self {
        let mut scene = self.clone();
        scene.prelude.extend(ops);
        scene
    }

    /// This scene with other `queries` afterwards.
    pub fn inspected_by(&self, queries: impl IntoIterator<Item = OpOf<S>>) -> Self {
        let mut scene = self.clone();
        scene.afterwards = queries.into_iter().collect();
        scene
    }

    /// A thread for each of `programs`. Put a writer first: see [`Threads::race`](crate::Threads).
    pub fn race<const N: usize>(&self, name: &str, programs: [&[OpOf<S>]; N]) -> Model {
        let (scene, programs) = (self.clone(), programs.map(<[_]>::to_vec));
        let name = format!("{}::{name}", self.component);
        let has_reader = programs.iter().any(|program| self.only_reads(program));
        let model = Model::new(&name, N, self.allowed(&programs), move |threads| {
            scene.play(|subject| {
                let spawn = |program: &Vec<_>| {
                    let (subject, program) = (subject.clone(), program.clone());
                    threads.spawn(move || perform(&*subject, &program))
                };
                let rivals: Vec<_> = programs[1..].iter().map(spawn).collect();
                let mut answers = vec![perform(&**subject, &programs[0])];
                answers.extend(rivals.into_iter().map(|rival| rival.join().unwrap()));
                answers
            })
        });
        if N == 2 && !has_reader {
            model.of_two_writes()
        } else {
            model
        }
    }

    /// One operation against another.
    pub fn pair(&self, name: &str, first: &OpOf<S>, second: &OpOf<S>) -> Model {
        self.race(name, [first, second].map(std::slice::from_ref))
    }

    /// Each of `writes` against each of `reads`, against itself, and against each later write.
    pub fn matrix(&self, writes: &[(&str, OpOf<S>)], reads: &[(&str, OpOf<S>)]) -> Vec<Model> {
        let mut models = Vec::new();
        for (position, (name, write)) in writes.iter().enumerate() {
            for (rival_name, rival) in reads.iter().chain(&writes[position..]) {
                models.push(self.pair(&format!("{name}_against_{rival_name}"), write, rival));
            }
        }
        models
    }

    pub(crate) fn allowed(&self, programs: &[Vec<OpOf<S>>]) -> BTreeSet<Outcome> {
        allowed_outcomes(&self.start(), programs, &self.afterwards)
    }

    /// Whether `program`, run alone, leaves every query with the answer that it had.
    fn only_reads(&self, program: &[OpOf<S>]) -> bool {
        let inspected_after = |program: &[OpOf<S>]| {
            let mut model = self.start();
            program.iter().for_each(|op| drop(model.apply(op)));
            Vec::from_iter(S::Model::inspection().iter().map(|op| model.apply(op)))
        };
        inspected_after(program) == inspected_after(&[])
    }

    fn start(&self) -> S::Model {
        let mut start = S::Model::new(&self.setup);
        for op in &self.prelude {
            let answer = start.apply(op);
            assert!(!matches!(answer, Answer::Refused(_)), "{op:?}: {answer:?}");
        }
        start
    }

    /// One execution, in which `threads` runs the threads and collects their answers.
    pub(crate) fn play(&self, threads: impl FnOnce(&Arc<S>) -> Vec<Vec<Answer>>) -> Outcome {
        // Loom does not see this `Arc`, so it adds no ordering and no interleavings.
        let subject = Arc::new(S::new(&self.setup));
        perform(&*subject, &self.prelude);
        let answers = threads(&subject);
        let afterwards = perform(&*subject, &self.afterwards);
        let subject = Arc::into_inner(subject).expect("the threads have ended");
        subject.finish();
        Outcome {
            answers,
            afterwards,
        }
    }
}

pub(crate) fn perform<S: Subject>(subject: &S, program: &[OpOf<S>]) -> Vec<Answer> {
    program.iter().map(|op| subject.apply(op)).collect()
}
