"""One random interleaving for each seed: two writers, two collectors and a reader."""

from tests.reliability.interleaving.scene import PUSHED, Scene
from tests.reliability.interleaving.world import Fate

# Few values, so that saves keep finding chunks that are about to be collected.
_FIRST, _SECOND = ("a0", "a1", "a2", "b0"), ("x0", "x1", "b0", "b1")
_CHAINED = ("s0", "s1", "s2", "s3", "s4")
_STARTS = ((), ("a0 x0",), ("a0 x0", "a1 x1"), ("a0 b0", "a0 x0"), ("a0 x0", "b0 b1"), ("a0 b0", "a1 b0", "a2 x1"))
_STARTS += (("a0 b0 s0", "a0 b0 s1", "a1 b0 s2"), ("a0 x0 s3", "a0 x0 s2", "a0 x0 s1", "a0 x0 s0"))
_FAULTS = (Fate.REFUSED, Fate.REPLY_LOST, Fate.REPLY_LOST, Fate.LATE, Fate.LATE)


def scene_for(seed):
    scene = Scene(seed, _STARTS[seed % len(_STARTS)], last=2 if seed % 7 == 0 else 1)
    world, random = scene.world, scene.world.random
    world.one_host, world.cheap_reads = random.random() < 0.3, random.random() < 0.3
    world.watches = random.random() < 0.3
    second_run = random.choice(("main", "other", "pushed", "pushed"))

    def save(run):
        state = f"{random.choice(_FIRST)} {random.choice(_SECOND)} {random.choice(_CHAINED)}"
        return "save", state, run, "keep" if random.random() < 0.15 else None

    def tag():
        return "tag", random.randrange(3), random.choice(("keep", "keep", "also"))

    def second():
        if random.random() < 0.35:
            return tag()
        return ("push", random.randrange(len(PUSHED))) if second_run == "pushed" else save(second_run)

    def gc():
        return "gc", random.choice(("main", "main", second_run))

    scene.start("writer 1", save("main"), *random.choice(([], [save("main")], [("gc",)], [tag()])))
    scene.start("writer 2", *(second() for _ in range(random.choice((1, 2)))))
    scene.start("collector 1", *(gc() for _ in range(random.choice((1, 2)))))
    scene.start("collector 2", random.choice((gc(), ("collect",))))
    scene.start("reader", ("read", random.choice((-1, -1, 0))))
    return scene


def play(scene):
    """Stalls are mostly placed at changes and within listings, and often last until others have finished."""
    world, random, counts = scene.world, scene.world.random, scene.oracle.counts
    switching, stalling = random.choice((0.02, 0.1, 0.5)), random.choice((0.05, 0.15, 0.3))
    faults, crashes = random.choice((0, 0.05, 0.15)), random.choice((0, 0, 0.03))
    lapsing = random.choice((0, 0.1, 0.4))
    awake, stalled, actor = list(world.actors), [], None
    while awake or stalled:
        if stalled and (not awake or (not actor and random.random() < 0.1)):
            awake.append(stalled.pop(random.randrange(len(stalled))))
        if world.late and random.random() < 0.02:
            world.land(random.randrange(len(world.late)))
        if not actor or random.random() < switching:
            actor = random.choice(awake)
        changes = actor.request.startswith(("put", "delete"))
        if random.random() < (stalling if changes else stalling / 6):
            counts["stalls"] += 1
            awake.remove(actor)
            stalled.append(actor)
            if random.random() < lapsing:
                counts["lapses"] += 1
                world.lapse()
            actor = None
            continue
        if changes and random.random() < crashes:
            counts["crashes"] += 1
            # Its last request may still be on its way.
            actor.step(random.choice((Fate.REFUSED, Fate.LATE, Fate.DONE)))
            actor.kill()
        elif actor.started and random.random() < (faults if changes else faults / 10):
            fate = random.choice(_FAULTS) if changes else Fate.REFUSED
            counts[f"faults: {fate.value}"] += 1
            actor.step(fate)
        else:
            actor.step()
        if actor.dead:
            awake.remove(actor)
            actor = None
    counts["requests"] += len(world.trace)
    scene.conclude()


def interleave(seed):
    """Returns the scene, and the exception if something went wrong. Call it within `staged`."""
    scene = scene_for(seed)
    try:
        play(scene)
    except Exception as error:
        return scene, error
    finally:
        scene.world.end()
    return scene, None
