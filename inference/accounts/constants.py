"""The accounts, and every constant of the pool with its meaning.

Distances are in the first batch's standard deviations. ``benchmarks/drift_ablation.py`` removes each account
in turn, and chooses the weights' constants with each stream left out.
"""

# Each account, and the log of its prior weight.
ACCOUNTS = {
    "tracker": 0.5,  # the classes have moved on their own, as the beam search finds
    "wandering": 1.5,  # on their own but mostly together, with one covariance
    "travelling": 1.5,  # with velocities, and each with its own covariance
    "settled": 0.5,  # everything has shifted and rescaled together, and then each class a little
    "rescaled": 0.0,  # everything has shifted and rescaled together, and the shares may have changed
    "shares": 1.5,  # only the shares have changed
    "still": 1.0,  # nothing has changed
    "boundary": 0.0,  # the boundary has moved, as only labels can show
    "forest": 2.0,  # nothing has changed, and trees draw the boundary
    "rescaled_forest": 0.5,  # everything has shifted and rescaled together, and trees draw it
    "estimator": 3.0,  # nothing has changed, and the user's own classifier draws it
}
SETTLED_IF_RIGID = -1.0  # "settled" has this instead where the classes are not clusters

# Weights before any labels.
ROW_POWER = 2.5  # a weight falls with this power of the account's energy distance from the rows,
ROW_NOISE = 0.003  # to which this is added: a smaller one cannot be told from zero
HINDSIGHT = 2.0  # over the rows, is added to the distance of an account whose frame was fitted to them,
SHARES_HINDSIGHT = 1.5  # and this for each class past two, if the shares were
HELD_OUT_POWER = (
    2.0  # a weight also falls with this power of the log-loss on the first batch's held-out rows,
)
HELD_OUT_NOISE = 0.05  # to which this is added
FOLDS = 3  # that hold them out
HELD_OUT_ROWS = 1500  # of the first batch that are predicted so, at most
ROW_MEMORY = 0.9  # the share of the rows' scores that outlasts a batch,
LABEL_MEMORY = 0.9  # and of the labels',
FULL_BATCH = 100  # if it has this many rows; a smaller one wears them less
SCORED_ROWS = 300  # of a batch, and of a forecast, at most

# Stacking and calibration.
PRIOR_LABELS = 6.0  # that the weights above are worth
BATCH_LABELS = 100.0  # one batch's labels are worth at most so many, because they share its accidents
STACKED_ROWS = 800  # the latest labelled rows, to which the weights are fitted
STACKING_PASSES = 30  # of expectation-maximisation
EXPONENTS = tuple(2 ** (step / 4) for step in range(-12, 7))  # to which probabilities may be raised
EXPONENT_PRECISION = 8.0  # of the normal prior on an exponent's logarithm
EVIDENCE_SCALE = 3.0  # nats; past this, one batch's evidence against an exponent grows only as its logarithm
LEAST_PROBABILITY = 1e-3  # over the classes, is added to a probability before it is raised to a power
SCORE_FLOOR = 0.02  # the share of an answer that is spread over all classes, so that no one label can sink it

# The share of the pool's answer that is spread over all classes, in case every account is wrong.
FLOOR = 0.01
HEDGE = 2.0  # and this times the accounts' mean distance from the rows,
MOST_HEDGE = 0.3  # up to this much
HEDGE_LABELS = 5.0  # so many recent labels halve that

# Memory. The chance that a labelled row stays falls with its age.
MEMORY_ROWS = 600  # for the GP and the Gaussians
LEARNER_ROWS = 3000  # for the trees and the user's classifier, or as many as the largest batch had,
LEARNER_VALUES = 4_000_000  # unless they would hold more numbers than this
RESERVED_SHARE = 1 / 3  # of the rows is divided evenly among the classes, so that rare ones are kept,
CLASS_ROWS = 10  # and each has at least so many
LEAST_CLASS_WORTH = 5.0  # rows that a class counts as, however long ago it was labelled
FRAME_ROWS = 50  # a smaller batch is joined by the rows before it, to show where the stream lies
WILD_DISTANCE = 20.0  # a value this many times as far from the median as most are does not move a frame
LEAST_SCALE = 0.01  # of a column in a frame

# The forests.
TREES = 60
SPLITS = 2.5  # times the root of the number of columns are tried at each node
NODE_ROWS = (2, 12, 40)  # that a node needs to be split; noisy labels need more
SMOOTHING_GAIN = 1.05  # the factor by which each step along those must lower the held-out log-loss
IN_BAG = 0.8  # the chance that a tree is grown on a row of the latest batch
FOREST_MEMORY = 6.0  # the time in which that chance falls to a quarter
TREE_ROWS = (500, 4000)  # the chances are scaled to give a tree no fewer, if there are so many, and no more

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

# Rows unlike the labelled ones.
USUAL = 0.99  # the quantile of the labelled rows that marks a column's range, and the usual gap between rows
MARGIN = 0.75  # a strange value lies outside that range by this share of its width,
GAP = 2.5  # or a strange row so many usual gaps from every labelled one
