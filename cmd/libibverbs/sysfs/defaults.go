package sysfs

import (
	"errors"
	"os"
	"strconv"
)

const standardVariable, pathsVariable = "XROCE_STANDARD", "XROCE_PATHS"

// QPDefaults are what xroce run sets of each verbs.QPConfig, since a program cannot.
type QPDefaults struct {
	Standard bool
	Paths    int
}

// Export hands them to the programs that this one starts.
func (d QPDefaults) Export() error {
	err := errors.Join(os.Unsetenv(standardVariable), os.Unsetenv(pathsVariable))
	if d.Standard {
		err = errors.Join(err, os.Setenv(standardVariable, "1"))
	}
	if d.Paths != 0 {
		err = errors.Join(err, os.Setenv(pathsVariable, strconv.Itoa(d.Paths)))
	}
	return err
}

// InheritedQPDefaults returns what Export has set.
func InheritedQPDefaults() QPDefaults {
	paths, _ := strconv.Atoi(os.Getenv(pathsVariable)) // 0 if it is not set
	return QPDefaults{Standard: os.Getenv(standardVariable) != "", Paths: paths}
}
