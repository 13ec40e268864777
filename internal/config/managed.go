package config

// Managed tunes the Managed Agents driver. The environment is named by flags or variables, as for ant.
type Managed struct {
	Key          Secret   `yaml:"key"`
	MemorySync   Duration `yaml:"memory_sync"`
	RecheckAfter Duration `yaml:"recheck_after"`
}
