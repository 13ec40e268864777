package web

import (
	"strings"

	"golang.org/x/net/html/atom"
)

// maxSpannedColumns is how many of a table's columns follow colspan and rowspan. Later cells take one place each.
const maxSpannedColumns = 100

// grid is where a table's writing stands.
type grid struct {
	layout bool  // it holds headings, code blocks or tables, so its cells are written as paragraphs
	ruled  bool  // the line under its first row is written
	row    int   // from 1
	column int   // of the open cell, from 0
	next   int   // the column after that cell
	bars   int   // how many cells of this row are begun in the output
	taken  []int // for each column, the last row that a cell has reached
}

// cellGrid returns the table whose cell is being written on one line, if any.
func (w *writer) cellGrid() *grid {
	if i := w.find(atom.Td); i >= 0 && !w.blocks[i].grid.layout {
		return w.blocks[i].grid
	}
	return nil
}

// leaveGrid gives up on showing the enclosing table as one, since what comes cannot stand in a Markdown cell.
func (w *writer) leaveGrid() {
	if grid := w.cellGrid(); grid != nil {
		grid.layout = true
	}
}

func (p *page) startRow() {
	i := p.find(atom.Table)
	if i < 0 {
		p.breakLine(1)
		return
	}
	p.closeFrom(i + 1)
	grid := p.blocks[i].grid
	grid.row, grid.next, grid.bars = grid.row+1, 0, 0
	p.push(block{tag: atom.Tr, gap: 1, grid: grid})
}

func (p *page) startCell(a attributes) {
	if p.find(atom.Tr) < p.find(atom.Table) {
		p.startRow()
	}
	p.space = true
	i := p.find(atom.Tr)
	if i < 0 {
		return
	}
	p.closeFrom(i + 1)
	p.closeMarks(0)
	grid := p.blocks[i].grid
	for grid.next < len(grid.taken) && grid.taken[grid.next] >= grid.row {
		grid.next++
	}
	grid.column = grid.next
	grid.next += max(min(a.colspan, maxSpannedColumns-grid.column), 1)
	for column := grid.column; a.rowspan > 1 && column < min(grid.next, maxSpannedColumns); column++ {
		grid.taken = append(grid.taken, make([]int, max(column+1-len(grid.taken), 0))...)
		grid.taken[column] = grid.row + a.rowspan - 1
	}
	cell := block{tag: atom.Td, grid: grid}
	if grid.layout {
		cell.gap = 1
	}
	p.push(cell)
}

func (p *page) endRow() {
	grid := p.blocks[len(p.blocks)-1].grid
	if grid.layout || grid.bars == 0 {
		return
	}
	p.closeMarks(0)
	p.out = append(p.out, strings.Repeat(" |", 1+grid.next-grid.bars)...)
	if !grid.ruled {
		grid.ruled = true
		p.newline()
		p.out = append(p.out, "|"+strings.Repeat(" --- |", grid.next)...)
	}
}
