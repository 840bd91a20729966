//! Closing the shim's end of a container's pipe or terminal. That [can block](super::relay), but only
//! in the process that closes the last copy, so a helper is made to be that one.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::relay::keep_trying;
use crate::child::Helper;

const GATHERING: Duration = Duration::from_millis(250);

thread_local!(static WAITING: RefCell<Vec<Rc<File>>> = const { RefCell::new(Vec::new()) });

/// With one fork for many, and none while a client waits for an exec's end.
pub(super) async fn close_soon(pipe: Rc<File>) {
    WAITING.with_borrow_mut(|pipes| pipes.push(pipe));
    if WAITING.with_borrow(Vec::len) == 1 {
        sleep(GATHERING).await;
        close(WAITING.take()).await;
    }
}

pub(super) async fn close(pipes: Vec<Rc<File>>) {
    let helper = || Helper::new(c"shim:close").keep(pipes.iter().map(|pipe| pipe.as_fd()));
    let helper = keep_trying(|| helper().spawn(|_, shim| shim.receive::<()>().map(drop))).await;
    drop(pipes);
    // It ends with its channel, and so after our copies have gone.
    helper.release();
}
