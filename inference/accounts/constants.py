"""The accounts, and every constant of the pool with its meaning.

Distances are in the first batch's standard deviations. ``benchmarks/drift_ablation.py`` removes each account
in turn, and chooses the weights' constants with each stream left out.
"""

# Each account, and the log of its prior weight.
ACCOUNTS = {
    "tracker": 0.5,  # the classes have moved on their own, as the beam search finds
    "wandering": 1.5,  # on their own but mostly together, with one covariance
    "travelling": 1.5,  # with velocities, and each with its own covariance
    "settled": 0.0,  # everything has shifted and rescaled together, and then each class a little
    "shifted": 0.0,  # everything has shifted together
    "rescaled": 0.0,  # everything has shifted and rescaled together
    "rebalanced": 0.0,  # that, and the classes' shares have changed
    "shares": 2.0,  # only the shares have changed
    "still": 1.0,  # nothing has changed
    "boundary": 0.0,  # the boundary has moved, as only labels can show
}
SETTLED_ALONE = 1.75  # "settled" has this instead where it is the only Gaussian account

# Weights.
ROW_POWER = 3.0  # a weight falls with this power of the account's energy distance from the rows,
ROW_NOISE = 0.003  # to which this is added: a smaller one cannot be told from zero
HINDSIGHT = 2.0  # over the rows, is added to the distance of an account whose frame was fitted to them
LABEL_POWER = 1.0  # and is multiplied by this power of the labels' likelihood
LABEL_ROWS = 20.0  # labels count as at most this many, and this many halve the say of the rows
ROW_MEMORY = 0.9  # the share of the rows' scores that outlasts a batch,
LABEL_MEMORY = 0.7  # and of the labels',
FULL_BATCH = 100  # if it has this many rows; a smaller one wears them less
SCORED_ROWS = 300  # of a batch, and of a forecast, at most
FLOOR = 0.01  # the share of each answer that is spread over all classes, in case every account is wrong
SCORE_FLOOR = 0.02  # the same for one account's score, so that no single label can sink it

# Memory.
MEMORY_ROWS = 600  # labelled rows; the chance that one stays falls with its age
CLASS_ROWS = 10  # of each class stay however old they are
FRAME_ROWS = 50  # a smaller batch is joined by the rows before it, to show where the stream lies
WILD_DISTANCE = 20.0  # a value this many times as far from the median as most are does not move a frame
LEAST_SCALE = 0.01  # of a column in a frame

# The boundary's kernel, whose variances are in squared logits.
LEVEL_VARIANCE = 4.0
LINEAR_VARIANCE = 2.0  # in each of three metrics
LOCAL_VARIANCE = 6.0  # of the exponential kernel, in each of them
WHITENING_RIDGE = 0.3  # as a share of the mean within-class variance
LEAST_RELEVANCE = (0.01, 0.05)  # added to the shares of a column's variance between and within classes
FARTHEST = 3.5  # values are cut off here, so that a wild one cannot swamp the linear kernel
BOUNDARY_MEMORY = 5.0  # the time in which a moving boundary's correlation with its past falls by e
JUMP_COST = 5.0  # nats; labels that the answers predicted this much worse than guessing show a jump
JUMP_TIME = 20.0  # which ages the boundary by so much

# The Gaussian accounts.
FILTERS = {  # covariance, and drift scales in the order of `Dynamics`
    "wandering": ("pooled", (0.3, 0.0, 0.01, 0.0, 0.9)),
    "travelling": ("full", (0.2, 0.03, 0.03, 0.0, 0.9)),
}
TAIL_DF = 4.0  # of the filters
RIDGE = 0.01  # variance added in every direction
SETTLING_PASSES = 2  # of refitting to the labelled rows and the batch's own answers
REBALANCING_PASSES = 3  # between the shares and the frame
SHARE_PASSES = 20  # of expectation-maximisation over the shares alone
SHARE_PRIOR_ROWS = 5.0  # that the labelled shares are worth in those passes

# When the tracker answers alone.
CONTRADICTION = 3.0  # not if its wrong labels pass the number expected by this many SDs, and this many more
AGREEMENT = 0.95  # again once a batch fits, and it has this share of the weight or of the pool's answers
