"""The progress bar of every command."""

import threading

from tqdm import tqdm


class ProgressBar(tqdm):
    """With a thread lock: creating tqdm's default lock would fix the caller's multiprocessing start method."""


ProgressBar.set_lock(threading.RLock())
