"""Every constant of the tracker, with its meaning.

Costs and gaps are in nats. Distances and drift scales are in within-class standard deviations, and variances
in their square. A checkpoint stores values, never positions in these tables, so any may be retuned.
"""

# The likelihood: two guards that the PyMC model does not have.
LABEL_ERROR = 1e-3  # the chance that a given label is wrong, which bounds what one mistake can do
WILD_SHARE = 1e-5  # the prior share of rows of no class, which come from a broad Cauchy distribution
LEAST_WEIGHT = 1e-3  # of a component whose share drifts; keeps an absent one within reach of its rows

# One hypothesis's update.
PASSES = 8  # of expectation-maximisation over a batch, at most
TOLERANCE = 0.1  # a pass that gains less is the last
LEAST_INFORMATION = 0.05  # that unlabelled rows give, as a share of what they would give if labelled
SURPRISING_MOVE = 5.0  # a forecast has failed if the update costs the prior this, plus 1 for each mean
SURPRISING_WILD_ROWS = 2.0  # or if more rows are wild than this,
SURPRISING_WILD_SHARE = 0.02  # plus this share of the rest
SURPRISING_SHARES = 3.0  # its shares have failed if their deviance passes this, plus 1 for each component

# The beam.
BEAM_WIDTH = 5  # hypotheses kept for their weight
RIVAL_STRUCTURES = 2  # and others, each kept as the best of another structure
BEAM_DEPTH = 30.0  # a hypothesis this far behind the leader is dropped
CONTENDER_GAP = 3.0  # one this far behind the leader may be proposed afresh
TRACK_GAP = 4.0  # one this far behind is left out of the reported tracks

# Drift scales, which move on grids. The order is that of `Dynamics`.
GRIDS = {
    "mean_drift": (0.003, 0.01, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0),
    "velocity_drift": (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3),
    "variance_drift": (0.003, 0.01, 0.03, 0.06, 0.12, 0.25),
    "share_drift": (0.0, 0.03, 0.1, 0.3, 1.0),
    "common_drift": (0.0, 0.6, 0.95, 0.999),
}
FIRST_DYNAMICS = (  # the beam starts with these
    (0.25, 0.0, 0.06, 0.0, 0.0),  # fast wandering
    (0.06, 0.03, 0.06, 0.0, 0.0),  # steady motion
    (0.25, 0.01, 0.06, 0.0, 0.95),  # motion in common
    (0.06, 0.0, 0.06, 0.0, 0.0),  # slow wandering
)
GRID_MOVES = 3  # moves to a neighbouring grid point that the leader proposes in each step
FREED_SHARE_DRIFT = 0.03  # of shares that were fixed until now

# The cost of each proposal: the negative log of its prior probability in one step.
GRID_MOVE_COST = 2.0
UPWARD_DISCOUNT = 1.0  # more mean or variance drift costs this much less, and less of it this much more
RESHAPE_COST = 4.0  # another covariance or tail
RETURN_COST = 5.0  # the batches that fitted no class were a passing fault
SHOCK_COST = 6.0  # a jump, a turn, new shares or new spreads
SPLIT_COST = 8.0
RELABEL_COST = 10.0  # tracks were swapped or lost
FULL_BATCH = 40  # rows; a batch with a share s of them proposes changes with chance s,
SMALL_BATCH_COST = 2.0  # and they cost this times -log s more

# The complexity penalty.
COMPONENT_PENALTY = 1.0  # for each component, in a full batch
SHARE_PENALTY = 0.005  # for each unlabelled row, if shares drift

# Changes of structure, of which the leader proposes one in each step.
MOST_COMPONENTS = 8  # in one class
RESHAPE_CHANCE = 0.4  # otherwise a split
SPLIT_PREFERENCE = 8.0  # a component is chosen for a split by its weight times its length to this power
SPLIT_OFFSET = 0.6  # of each half from the middle, in standard deviations along the longest axis
SPLIT_WEIGHT_ROWS = 100.0  # the shares are then worth at most this many rows for each component
SPLIT_COVARIANCE_ROWS = 20.0  # and each half's covariance this many for each feature
SPLIT_MEAN_VARIANCE = 0.1  # added to each half's mean
SPLIT_VELOCITY_VARIANCE = 0.003  # and to its velocity

# Shocks, proposed when a forecast has failed.
JUMP_VARIANCES = ((100.0, 0.0), (1.0, 1.0))  # added to the means: (in common, each on its own)
SHOCK_EVEN_SHARE = 0.1  # new shares start this far towards equal ones
SHOCK_COVARIANCE_ROWS = 10.0  # new spreads leave the old ones worth this many rows for each feature
SHARE_PASSES = 10  # of expectation-maximisation over the shares alone
SHARE_PRIOR_ROWS = 0.1  # that each component is given in those passes

# Repairs, proposed when labels contradict the tracks, and new classes.
SWAP_TIE_VOTES = 0.1  # for a class to keep its own track
OWNER_VOTES = 0.5  # for a component to keep its class
RESTART_VARIANCE = 1.0  # of the mean of a class that starts, or starts again, at its labelled rows
RESTART_SHARE = 0.5  # of its share among the labels, which a class that starts again has at least
LEAST_NEW_SHARE = 0.05  # of a new class

# The first batch: which structures are tried.
HEAVY_TAILS = 4.0  # degrees of freedom, tried beside Gaussian tails
REGULARISERS = ((1.0, 1e-8), (10.0, 1e-8), (1e-3, 1e-2))  # (shrinkage, ridge); all three if rows are scarce
SCARCE_ROWS = 10  # for each feature, in the smallest class
WILD_DISTANCE = 20  # a row this many times as far from its class's median as most rows is left out
ROWS_PER_PARAMETER = 3  # that a component needs, or it is a fit to outliers or to ties
CLUSTER_RIDGE = 1e-3  # on the covariances of the mixtures that BIC compares
CLUSTER_STARTS = 2  # for each of those
CLUSTER_PATIENCE = 2  # more components than the best so far that are still tried
REWEIGHTINGS = 3  # passes that fit heavy tails

# The first batch: which structures are kept.
MOST_MARKED_ROWS = 4000  # that are used to compare structures
FOLDS = 4  # of cross-validation
SCORE_ERRORS = 2.0  # standard errors that held-out labels may score below the best; half if rows are scarce
SCORE_SLACK = 0.02  # and this much more for each row
REFIT_PASSES = 50  # of the refit with the labels hidden
REFIT_DISCOUNT = 4.0  # in which the labelled fit is worth this many times fewer rows
MOST_DISAGREEMENT = 0.08  # the share of rows whose class that refit may change
REFIT_GAIN_ERRORS = 2.0  # standard deviations of chi-squared that its density may gain by chance
HEAVY_TAILS_GAP = 5.0  # classes whose held-out density gains this from heavy tails are not Gaussian
ENTANGLED = 1 / 3  # of the errors of guessing the commonest class; with more, classes are not clusters
NOT_NORMAL = 40.0  # and with a Jarque-Bera statistic over this too, the tracker cannot tell where they part
FAR_FROM_NORMAL = 0.15  # of that statistic for each row, as at a skewness of 1; a uniform column has 0.06

# Rows that fit no class.
UNUSUAL = 0.01  # a row this far into every component's tail fits no class
MOST_STRETCH = 2.0  # nor does one whose squared distance the new covariances shrank by more than this
UNFORESEEN = 4.0  # nor does one with this novelty under a forecast that failed
MOST_UNEXPLAINED = 0.05  # a batch does not fit if more than this share of its rows fit no class,
STRAYS = 5  # and so many more

# Columns.
LEAST_ROWS = 20  # that a batch needs to show ties, a stuck column, or a new column's moments
ROWS_PER_VALUE = 4  # a column with this many rows for each distinct value is discrete
FINEST_GRAIN = 0.1  # a discrete column with a finer spacing is taken as continuous
ALWAYS_WIDE = 256  # features
NEVER_WIDE = 20  # features; in between, a stream is wide with more than one for every two labelled rows
ROWS_PER_COLUMN = 5  # labelled rows for each column that a wide stream tracks
TRACKED_COLUMNS = (5, 64)  # but no fewer and no more than these
SCREEN_MEMORY = 0.7  # the share of the screen's score that outlasts a batch
SCREEN_FALSE_ALARMS = 1e-3  # in each batch, over all columns
RELEVANCE_ROWS = 500  # the latest labelled rows, to which the relevance model is fitted
RELEVANCE_WAIT = (50, 8000)  # the fewest and the most labelled rows between its fits

# Reports.
# In a steady Kalman filter of gain g, the rows' noise makes 1 / (2 - g) of the error: from a half to all.
ERROR_FROM_NOISE = 0.75
LEAST_OVERLAP_ROWS = 5  # in a class and outside it, for its overlap to count
SWAPPABLE = 0.6  # the overlap of two equal classes about 1.5 standard deviations apart

# Arithmetic, which changes no result.
BLOCK = 256  # rows that fit the processor's cache
MATRIX_PRODUCTS_PAY = 12  # features from which BLAS beats plain loops
FAR = 1e50  # standardised values are clipped here, so that their squares stay finite
