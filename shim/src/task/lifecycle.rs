//! The one owner of a task's [`State`]. It saves each change, and wakes those who wait for it.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::future::pending;
use std::path::PathBuf;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::caller::Caller;
use super::state::{self, Action, Change, INIT, Progress, Stage, State};
use crate::base::error::{Error, Result};
use crate::saved::{Key, ROOT, Savable, Saved};
use crate::stdio::Targets;

pub(super) struct Lifecycle {
    /// It owns all else that is saved of the task.
    pub place: Saved<Place>,
    state: RefCell<State>,
    /// One for each process, so that a change saves only that, and wakes only its own waiters.
    parts: RefCell<BTreeMap<String, Part>>,
}

/// Enough to undo a Create.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Place {
    pub id: String,
    pub bundle: PathBuf,
    pub config_path: Option<PathBuf>,
    /// Why it has failed. Its streams are closed then, so it must not be tried again.
    pub failure: Option<Error>,
}

impl Savable for Place {
    const KIND: &str = "task";
}

#[derive(Serialize, Deserialize)]
struct Entry {
    id: String,
    process: state::Process,
}

impl Savable for Entry {
    const KIND: &str = "process";
}

struct Part {
    entry: Saved<Entry>,
    view: watch::Sender<Progress>,
}

/// One process's part of the state. It outlasts the process's deletion.
#[derive(Clone)]
pub(super) struct View {
    progress: watch::Receiver<Progress>,
    /// What is saved under it goes with the process.
    pub key: Key,
}

impl Lifecycle {
    pub fn new(place: Place, targets: Targets) -> Rc<Self> {
        let (place, state) = (Saved::new(ROOT, place), State::new(targets));
        let init = Entry { id: INIT.to_owned(), process: state.init.clone() };
        let parts = BTreeMap::from([part(Saved::new(place.key(), init))]);
        Rc::new(Self { place, state: state.into(), parts: parts.into() })
    }

    pub fn restore_all() -> Result<Vec<Rc<Self>>> {
        let mut all = Vec::new();
        for place in Saved::<Place>::restore_all(ROOT)? {
            let entries = Saved::<Entry>::restore_all(place.key())?;
            let process =
                |entry: &Saved<Entry>| (entry.get().id.clone(), entry.get().process.clone());
            let mut execs: BTreeMap<_, _> = entries.iter().map(process).collect();
            // A task without one has been deleted.
            let Some(init) = execs.remove(INIT) else { continue };
            let parts = RefCell::new(entries.into_iter().map(part).collect());
            all.push(Rc::new(Self { place, state: State { init, execs }.into(), parts }));
        }
        Ok(all)
    }

    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    pub fn view(&self, id: &str) -> Result<View> {
        let parts = self.parts.borrow();
        let part = parts.get(id).ok_or_else(state::finished)?;
        Ok(View { progress: part.view.subscribe(), key: part.entry.key() })
    }

    pub fn apply(&self, id: &str, change: &Change) -> Result<Action> {
        let (progress, action) = self.state.borrow_mut().apply(id, change)?;
        let mut parts = self.parts.borrow_mut();
        if let Change::Add { targets, .. } = change {
            let process = state::Process { targets: targets.clone(), progress };
            parts
                .extend([part(Saved::new(self.place.key(), Entry { id: id.to_owned(), process }))]);
        }
        if let Some(part) = parts.get(id).filter(|part| *part.view.borrow() != progress) {
            part.entry.update(|entry| entry.process.progress = progress);
            part.view.send_replace(progress);
        }
        match progress.stage {
            // The execs go with their task.
            Stage::Deleted if id == INIT => parts.clear(),
            Stage::Deleted => drop(parts.remove(id)),
            _ => {}
        }
        Ok(action)
    }

    /// Gives up `work`, and so kills its helper, once the process is being killed. The table says
    /// whether the caller's leaving kills it.
    pub async fn unless_called_off<T>(
        &self,
        id: &str,
        caller: &Caller,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>> {
        let view = self.view(id)?;
        let note_departure = async {
            caller.leaves().await;
            let _ = self.apply(id, &Change::CallerLeft);
            pending().await
        };
        Ok(tokio::select! {
            biased;
            never = note_departure => never,
            _ = view.until(|it| it.is_being_killed) => None,
            result = work => Some(result),
        })
    }
}

fn part(entry: Saved<Entry>) -> (String, Part) {
    let (id, progress) = (entry.get().id.clone(), entry.get().process.progress);
    (id, Part { entry, view: watch::Sender::new(progress) })
}

impl View {
    pub fn now(&self) -> Progress {
        *self.progress.borrow()
    }

    /// It also returns once the process is deleted.
    pub async fn until(&self, holds: impl FnMut(&Progress) -> bool) -> Progress {
        let _ = self.progress.clone().wait_for(holds).await;
        self.now()
    }
}
