"""A generated log with patterns that a sequence model can find and popularity cannot."""

import numpy as np
import pandas as pd

SHOWS = ["comet", "harbor", "jungle", "kitchen", "legend", "mirage", "orbit", "prairie", "signal", "tundra"]


def binge_log(users: int = 2000, seasons: int = 4, episodes: int = 15, seed: int = 0) -> pd.DataFrame:
    """Viewers of ten shows. Mostly they go on to the next episode; now and then they jump elsewhere.

    Jumps favour the first shows, so that popularity is a fair rival. Nobody sees an episode twice.
    """
    rng = np.random.default_rng(seed)
    names = np.array(
        [f"{s}-s{i + 1}e{j + 1:02}" for s in SHOWS for i in range(seasons) for j in range(episodes)]
    )
    user = np.repeat(np.arange(users), rng.integers(8, 60, users))
    at = np.arange(len(user))
    jumps = (rng.random(len(user)) < 0.25) | (np.diff(user, prepend=-1) > 0)
    last_jump = np.maximum.accumulate(np.where(jumps, at, 0))
    landing = (rng.random(len(user)) ** 2 * len(names)).astype(np.int64)
    item = (landing[last_jump] + at - last_jump) % len(names)
    events = pd.DataFrame({"user_id": user, "item_id": names[item], "time": at})
    return events.drop_duplicates(["user_id", "item_id"], ignore_index=True)


def shop_log(users: int = 1000, items: int = 300, habit: float = 0.7, seed: int = 0) -> pd.DataFrame:
    """Orders over half a year, whose lines are listed by item id, as in a shop's export.

    With the chance `habit`, a line is one of the customer's five staples or from their aisle of twenty items.
    All others are drawn uniformly, so at 0 there is nothing to learn.
    """
    rng = np.random.default_rng(seed)
    buyer = np.repeat(np.arange(users), rng.integers(4, 12, users))
    when = np.datetime64("2024-01-01", "s") + rng.integers(182 * 86400, size=len(buyer)).astype("m8[s]")
    order = np.repeat(np.arange(len(buyer)), rng.integers(2, 7, len(buyer)))
    user, size = buyer[order], len(order)
    staple = rng.integers(items, size=(users, 5))[user, rng.integers(5, size=size)]
    aisle = (20 * rng.integers(items, size=users)[user] + rng.integers(20, size=size)) % items
    chance = rng.random(size)
    item = np.select([chance < habit / 3, chance < habit], [staple, aisle], rng.integers(items, size=size))
    columns = {"customer_id": user, "sku": np.char.mod("sku-%04d", item), "ordered_at": when[order]}
    return pd.DataFrame(columns).drop_duplicates().sort_values(["ordered_at", "sku"], ignore_index=True)


def feed_log(users: int = 1000, misclicks: float = 0.0, seed: int = 0) -> pd.DataFrame:
    """Impressions of clips on ten topics, of which each user likes three and dislikes three.

    They click on what they like, more so in the search tab, and now and then they like or hide a clip.
    `misclicks` is the chance that they click on a clip of a topic that they dislike, all the same.
    """
    rng = np.random.default_rng(seed)
    tastes = rng.permuted(np.tile([1, 1, 1, 0, 0, 0, 0, -1, -1, -1], (users, 1)), axis=1)
    user = np.repeat(np.arange(users), rng.integers(20, 100, users))
    topic, clip, search = (rng.integers(0, top, len(user)) for top in (len(SHOWS), 20, 4))
    taste, chance = tastes[user, topic], rng.random((3, len(user)))
    clicked = chance[0] < 1 / (1 + np.exp(1 - 2.5 * taste - (search == 0)))
    event = np.select([clicked & (taste > 0), ~clicked & (taste < 0)], ["like", "hide"], "view")
    columns = {
        "user_id": user,
        "item_id": np.char.add(np.array(SHOWS)[topic], np.char.mod("-%02d", clip)),
        "time": rng.permutation(len(user)),
        "tab": np.where(search == 0, "search", "home"),
        "clicked": clicked | ((taste < 0) & (chance[1] < misclicks)),
        "event": np.where(chance[2] < 0.3, event, "view"),
    }
    return pd.DataFrame(columns).sort_values("time", ignore_index=True)


def bait_log(users: int = 2000, baits: int = 3000, seed: int = 0) -> pd.DataFrame:
    """Each user falls for eight baits at random, and then picks four items of one of forty tastes.

    Items from 400 on are the baits. Each is too rare for a log to unmask it, but its content can.
    """
    rng = np.random.default_rng(seed)
    picks = 10 * rng.integers(40, size=(users, 1)) + rng.random((users, 10)).argsort(1)[:, :4]
    items = np.hstack([400 + rng.integers(baits, size=(users, 8)), picks])
    return pd.DataFrame({"user_id": np.arange(users).repeat(12), "item_id": items.ravel()})
